// Requests to the review server.

import { showMessage } from "./dom.js";

const OBJECT_URL_LIFETIME_MS = 10000;
let taskQueue = Promise.resolve();

async function sendRequest(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  // Under the page's own no-referrer policy, a browser may omit the Origin header too.
  const response = await fetch(path, { referrerPolicy: "origin", ...(body && post) }).catch(() => {
    throw new Error("facewarp review has stopped, so nothing more is saved. Start it again.");
  });
  if (response.ok) return response;
  throw new Error(response.status === 409 ? (await response.json()).error : response.statusText);
}

// Sends a POST request if `body` is given, and otherwise a GET request.
export async function fetchJson(path, body) {
  return (await sendRequest(path, body)).json();
}

export async function fetchImage(path) {
  const image = new Image();
  image.src = URL.createObjectURL(await (await sendRequest(path)).blob());
  await image.decode();
  setTimeout(() => URL.revokeObjectURL(image.src), OBJECT_URL_LIFETIME_MS);
  return image;
}

// Tasks run one at a time, so that changes reach the server in the order in which they were made.
export function enqueueTask(task) {
  taskQueue = taskQueue.then(task).catch((error) => showMessage(error.message));
}
