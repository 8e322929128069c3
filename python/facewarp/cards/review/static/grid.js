// The grid of thumbnails, and its selection.

import { createElement, formatSummary, getElement, setChildren } from "./dom.js";

export class Grid {
  #tiles = new Map();
  #records = [];
  #selection = new Set();
  #anchor = null;  // where a shift-click's range starts

  // `onOpen` receives the record whose name is clicked.
  constructor(onOpen) {
    this.onOpen = onOpen;
  }

  get selectedRecords() {
    return [...this.#selection];
  }

  showRecords(records) {
    this.#records = records;
    setChildren(getElement("tiles"), records.map((record) => this.#tiles.get(record) ?? this.#createTile(record)));
    this.setSelection([]);
  }

  updateTile(record) {
    const tile = this.#tiles.get(record);
    if (!tile) return;
    const summary = formatSummary(record);
    const thumbnail = record.thumbnail
      ? createElement("img", { loading: "lazy", alt: "", draggable: false, src: `images/${record.thumbnail}` })
      : "no image";
    const name = createElement("button", { title: `Open ${record.file}` }, record.label);
    name.onclick = (event) => {
      event.stopPropagation();
      this.onOpen(record);
    };
    tile.dataset.status = record.status;
    tile.replaceChildren(
      createElement("div", {}, thumbnail),
      name,
      createElement("small", { className: record.status, title: summary }, summary),
    );
  }

  setSelection(records) {
    for (const record of this.#selection) this.#tiles.get(record).ariaChecked = false;
    this.#selection = new Set(records);
    for (const record of records) this.#tiles.get(record).ariaChecked = true;
    getElement("selection-count").textContent = `${this.#selection.size} of ${this.#records.length} selected`;
  }

  #createTile(record) {
    const tile = createElement("li", { role: "checkbox", ariaChecked: false, tabIndex: 0 });
    tile.onclick = ({ shiftKey }) => this.#toggleSelection(record, shiftKey);
    tile.onkeydown = (event) => {
      if (event.key !== " " || event.target !== tile) return;
      event.preventDefault();
      this.#toggleSelection(record, event.shiftKey);
    };
    this.#tiles.set(record, tile);
    this.updateTile(record);
    return tile;
  }

  #toggleSelection(record, extendsRange) {
    const indices = [this.#anchor, record].map((end) => this.#records.indexOf(end));
    if (extendsRange && indices[0] >= 0) {
      const range = this.#records.slice(Math.min(...indices), Math.max(...indices) + 1);
      this.setSelection([...this.#selection, ...range]);
    } else {
      this.setSelection([...this.#selection.symmetricDifference(new Set([record]))]);
    }
    this.#anchor = record;
  }
}
