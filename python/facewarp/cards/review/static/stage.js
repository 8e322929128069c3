// The photo with its draggable eyes and frame, and the card beside it. Coordinates are the upright photo's pixels.

import { getElement } from "./dom.js";

const stage = getElement("stage");
const canvas = getElement("card");
const eyeHandles = [getElement("left-eye"), getElement("right-eye")];
const RADIANS_PER_DEGREE = Math.PI / 180;

function setAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

export class Stage {
  // `onChange` receives "eyes" or "framing" and the new value, when a drag ends or a face is chosen.
  constructor(onChange) {
    this.onChange = onChange;
    this.clear();
    eyeHandles.forEach((handle, index) => this.#makeDraggable(handle, "eyes", (start, from, to) =>
      start.with(2 * index, start[2 * index] + to.x - from.x).with(2 * index + 1, start[2 * index + 1] + to.y - from.y)));
    this.#makeDraggable(getElement("outline"), "framing", ([x, y, ...rest], from, to) =>
      [x + to.x - from.x, y + to.y - from.y, ...rest]);
    this.#makeDraggable(getElement("corner"), "framing", ([x, y, height, tilt], from, to) =>
      [x, y, height * Math.hypot(to.x - x, to.y - y) / Math.hypot(from.x - x, from.y - y), tilt]);
  }

  clear() {
    this.photo = this.eyes = this.framing = null;
    getElement("photo").removeAttribute("href");
    this.showFaces([]);
    this.#render();
  }

  showPhoto(photo, [width, height]) {
    Object.assign(this, { photo, width, height });
    setAttributes(getElement("photo"), { href: photo.src, width, height });
    const margin = 0.06 * Math.max(width, height);
    setAttributes(stage, { viewBox: [-margin, -margin, width + 2 * margin, height + 2 * margin].join(" ") });
  }

  // With no eyes, the handles start in the middle of the photo.
  showHandles(eyes, framing, rotation) {
    this.eyes = eyes ?? [0.42 * this.width, 0.42 * this.height, 0.58 * this.width, 0.42 * this.height, rotation];
    this.framing = framing;
    this.#render();
  }

  showCard(card) {
    canvas.classList.toggle("hidden", !card);
    if (!card) return;
    Object.assign(canvas, { width: card.naturalWidth, height: card.naturalHeight });
    canvas.getContext("2d").drawImage(card, 0, 0);
  }

  showFaces(faces) {
    this.faces = faces;
    const createShape = (name, attributes) => setAttributes(document.createElementNS(stage.namespaceURI, name), attributes);
    getElement("faces").replaceChildren(...faces.flatMap(({ center: [x, y], size }, index) => {
      const ring = createShape("circle", { cx: x, cy: y, r: 1.5 * size });
      const number = createShape("text", { x, y: y + 1.4 * size, "font-size": Math.max(0.7 * size, this.height / 30) });
      number.textContent = index + 1;
      ring.addEventListener("click", () => this.chooseFace(index));
      return [ring, number];
    }));
  }

  chooseFace(index) {
    if (this.faces[index]) this.onChange("eyes", this.faces[index].eyes);
  }

  zoom(factor) {
    if (!this.framing) return;
    this.framing = this.framing.with(2, this.framing[2] / factor);
    this.#render();
    this.#previewCard();
    this.onChange("framing", this.framing);
  }

  #render() {
    const radius = Math.max(this.width, this.height) / 70;
    getElement("frame").classList.toggle("hidden", !this.framing);
    eyeHandles.forEach((handle, index) => {
      handle.classList.toggle("hidden", !this.eyes);
      if (this.eyes) setAttributes(handle, { cx: this.eyes[2 * index], cy: this.eyes[2 * index + 1], r: radius });
    });
    if (!this.framing) return;
    const [x, y, height, tilt] = this.framing, width = height * canvas.width / canvas.height;
    setAttributes(getElement("frame"), { transform: `translate(${x} ${y}) rotate(${tilt})` });
    setAttributes(getElement("outline"), { x: -width / 2, y: -height / 2, width, height });
    setAttributes(getElement("corner"), { cx: width / 2, cy: height / 2, r: radius });
  }

  // Approximates the card until the server's render arrives.
  #previewCard() {
    const context = canvas.getContext("2d"), [x, y, height, tilt] = this.framing;
    context.save();
    context.fillStyle = "#fff";
    context.fillRect(0, 0, canvas.width, canvas.height);
    context.translate(canvas.width / 2, canvas.height / 2);
    context.scale(canvas.height / height, canvas.height / height);
    context.rotate(-tilt * RADIANS_PER_DEGREE);
    context.drawImage(this.photo, -x - 0.5, -y - 0.5, this.width, this.height);
    context.restore();
  }

  #makeDraggable(node, property, computeValue) {
    const getPoint = (event) => new DOMPoint(event.clientX, event.clientY).matrixTransform(stage.getScreenCTM().inverse());
    node.addEventListener("pointerdown", (downEvent) => {
      if (downEvent.button) return;
      const start = this[property], from = getPoint(downEvent), { photo } = this;
      node.setPointerCapture(downEvent.pointerId);
      node.onpointermove = (event) => {
        if (this.photo !== photo) return;
        this[property] = computeValue(start, from, getPoint(event));
        this.#render();
        if (property === "framing") this.#previewCard();
      };
      node.onlostpointercapture = () => {
        node.onpointermove = null;
        if (this.photo === photo && this[property] !== start) this.onChange(property, this[property]);
      };
    });
  }
}
