// The filters, the list, the detail view and the keyboard.

import { enqueueTask, fetchImage, fetchJson } from "./api.js";
import { createElement, formatStatus, formatSummary, getElement, setChildren, showMessage } from "./dom.js";
import { Grid } from "./grid.js";
import { isRefusalDialogOpen, promptForRefusal, setRefusalFaults } from "./refusal.js";
import { Stage } from "./stage.js";

const ZOOM_STEP = 1.02;
const FILTERS = {
  review: ({ status }) => status === "review",
  reject: ({ status }) => status === "reject",
  ok: ({ status }) => status === "ok",
  all: () => true,
  identity: ({ hasIdentityFault }) => hasIdentityFault,
  unassigned: ({ ownerId }) => roster !== null && !ownerId,
};

const stage = new Stage((property, value) => saveChange(selectedRecord, property, value));
const grid = new Grid((record) => {
  selectedRecord = record;
  setView("detail");
});
const recordsById = new Map();
let roster = null;
let filterName = "all";
let listedRecords = [];
let selectedRecord = null;
let displayedRecord = null;  // null while the selected record loads: only what is on the screen can be decided
let rotation = 0;

const isGridView = () => document.body.dataset.view === "grid";
const formatPerson = ({ id, name }) => `${id} ${name}`.trim();

function renderRow(record) {
  record.row.replaceChildren(
    createElement("b", {}, record.label),
    createElement("small", { className: record.status }, formatSummary(record)),
  );
}

function renderCounts() {
  const records = [...recordsById.values()];
  for (const button of getElement("filters").children) {
    button.lastChild.textContent = records.filter(FILTERS[button.dataset.filter]).length;
    button.ariaPressed = button.dataset.filter === filterName;
  }
}

function renderFaultOptions(records) {
  const select = getElement("fault-filter");
  const selectedFault = select.value;
  const counts = [...Map.groupBy(records.flatMap(({ faults }) => faults), (fault) => fault)]
    .map(([fault, occurrences]) => [fault, occurrences.length])
    .sort((first, second) => second[1] - first[1]);
  select.replaceChildren(
    new Option("Any fault", ""),
    ...counts.map(([fault, count]) => new Option(`${fault} (${count})`, fault, false, fault === selectedFault)),
  );
}

// This runs only when a filter changes. A decided record therefore stays listed, and a mistake can be undone.
function applyFilters() {
  const records = [...recordsById.values()].filter(FILTERS[filterName]);
  renderFaultOptions(records);
  const fault = getElement("fault-filter").value;
  const maxFaultCount = getElement("only-fault").checked ? Number(Boolean(fault)) : Infinity;
  const query = getElement("search").value.toLowerCase();
  listedRecords = records.filter(({ faults, label, file }) =>
    (!fault || faults.includes(fault))
    && faults.length <= maxFaultCount
    && `${label} ${file} ${faults}`.toLowerCase().includes(query));
  setChildren(getElement("list"), listedRecords.map(({ row }) => row));
  renderCounts();
  setView(document.body.dataset.view);
}

function setView(view) {
  document.body.dataset.view = view;
  for (const button of getElement("views").children) button.ariaPressed = button.dataset.view === view;
  showMessage("");
  if (view === "grid") grid.showRecords(listedRecords);
  else selectRecord(listedRecords.includes(selectedRecord) ? selectedRecord : listedRecords[0]);
}

function selectRecord(record) {
  getElement("list").querySelector("[aria-current=true]")?.removeAttribute("aria-current");
  selectedRecord = record;
  displayedRecord = null;
  document.body.classList.toggle("empty", !record);
  if (!record) {
    getElement("label").textContent = "No photos here";
    getElement("file").textContent = "";
    return;
  }
  record.row.ariaCurrent = true;
  record.row.scrollIntoView({ block: "nearest" });
  stage.clear();
  enqueueTask(() => displayRecord(record));
}

function renderDetails(record) {
  getElement("label").textContent = record.label;
  getElement("file").textContent = record.file === record.label ? "" : record.file;
  Object.assign(getElement("status"), { textContent: formatStatus(record), className: record.status });
  const facts = [
    record.refusalReasons.join(", "),
    record.headMm && `head ${record.headMm.toFixed(1)} mm`,
    record.isAdjusted && "adjusted",
    record.cardFile ? `saved as ${record.cardFile}` : record.card ? "not in the directory" : "no card",
    ...record.withdrawnFiles.map((name) => `your own version is in ${name}`),
  ];
  getElement("facts").textContent = facts.filter(Boolean).map((fact) => `· ${fact}`).join(" ");
  getElement("reasons").replaceChildren(...record.reasons.map(({ text, status, advice }) =>
    createElement("li", { className: status }, text, createElement("small", {}, advice))));

  getElement("assignment").hidden = !FILTERS.unassigned(record);
  getElement("unassign").hidden = !record.isAssigned;
  getElement("owner").value = "";
  const suggestions = roster?.filter(({ id }) => record.suggestedOwners.includes(id)) ?? [];
  getElement("suggestions").replaceChildren(...suggestions.map((person) =>
    createElement("button", { type: "button", onclick: () => saveChange(record, "owner", person.id) },
      `Assign to ${formatPerson(person)}`)));
}

async function createComparison(comparison) {
  const path = comparison.image ? `images/${comparison.image}` : `gallery-photo?id=${encodeURIComponent(comparison.id)}`;
  const image = await fetchImage(path).catch((error) => createElement("small", {}, error.message));
  const caption = `${comparison.image ? "Sent by" : "In the gallery:"} ${formatPerson(comparison)}`;
  return createElement("figure", {}, createElement("figcaption", {}, caption), image);
}

async function displayRecord(record) {
  if (record !== selectedRecord) return;
  const details = await fetchJson(`records/${record.id}`);
  const savedRotation = details.eyes?.[4] ?? 0;
  const [photo, card, ...comparisons] = await Promise.all([
    details.size && fetchImage(`records/${record.id}/photo/${savedRotation}`).catch((error) => error),
    details.card && fetchImage(`images/${details.card}`),
    ...details.comparisons.map(createComparison),
  ]);
  if (record !== selectedRecord) return;
  updateRecords([details]);
  showMessage(photo?.message ?? (record.size && !record.eyes ? "Drag the green rings onto the eyes to make a card." : ""));
  rotation = savedRotation;
  renderDetails(record);
  getElement("comparisons").replaceChildren(...comparisons);
  stage.clear();
  stage.showCard(card);
  displayedRecord = record;
  if (!(photo instanceof Image)) return;
  stage.showPhoto(photo, record.size);
  stage.showHandles(record.eyes, record.framing, rotation);
  if (record.faults.includes("two faces")) enqueueTask(() => detectFaces(record));
}

async function detectFaces(record) {
  if (record !== selectedRecord || !stage.photo) return;
  const faces = await fetchJson(`records/${record.id}/faces/${rotation}`);
  if (record !== selectedRecord) return;
  stage.showFaces(faces);
  if (!faces.length) showMessage("No face was found. Drag the green rings onto the eyes.");
}

async function rotatePhoto(record) {
  if (record !== selectedRecord || !stage.photo) return;
  const newRotation = (rotation + 90) % 360;
  const photo = await fetchImage(`records/${record.id}/photo/${newRotation}`);
  if (record !== selectedRecord) return;
  const size = [stage.height, stage.width];
  const isSavedRotation = newRotation === record.eyes?.[4];
  rotation = newRotation;
  stage.clear();
  stage.showPhoto(photo, size);
  stage.showHandles(isSavedRotation ? record.eyes : null, isSavedRotation ? record.framing : null, rotation);
  showMessage(isSavedRotation ? "" : "Drag the green rings onto the eyes to make a card this way up.");
}

function updateRecords(summaries) {
  for (const summary of summaries) {
    const record = recordsById.get(summary.id);
    if (!record) continue;
    Object.assign(record, summary);
    renderRow(record);
    grid.updateTile(record);
  }
  renderCounts();
}

// `property` is "eyes", "framing" or "owner".
function saveChange(record, property, value) {
  enqueueTask(async () => {
    updateRecords(await fetchJson(`records/${record.id}/${property}`, { version: record.version, [property]: value }));
    await displayRecord(record);
  });
}

async function saveDecision(records, status, refusal) {
  const versions = Object.fromEntries(records.map(({ id, version }) => [id, version]));
  updateRecords(await fetchJson("decisions", { versions, status, ...refusal }));
}

async function decideDisplayedRecord(status) {
  const record = displayedRecord;
  const refusal = status === "reject" ? await promptForRefusal([record]) : {};
  if (!refusal) return;
  displayedRecord = null;  // a key that is meant for the next photo must not change this one
  enqueueTask(async () => {
    try {
      await saveDecision([record], status, refusal);
    } finally {
      if (record === selectedRecord) displayedRecord = record;
    }
    if (record !== selectedRecord) return;
    const nextRecord = listedRecords[listedRecords.indexOf(record) + 1];
    if (status && nextRecord) return selectRecord(nextRecord);
    await displayRecord(record);
    if (status) showMessage("That was the last photo of this list.");
  });
}

async function decideGridSelection(status) {
  const selection = grid.selectedRecords;
  const isEligible = (record) => status !== "ok" || (record.canApprove && !record.hasIdentityFault);
  const records = selection.filter(isEligible);
  const refusal = status === "reject" && records.length ? await promptForRefusal(records) : {};
  if (!refusal) return;
  enqueueTask(async () => {
    if (records.length) await saveDecision(records, status, refusal);
    const skippedRecords = selection.filter((record) => !isEligible(record));
    grid.setSelection(skippedRecords);
    showMessage(skippedRecords.length
      ? `${records.length} approved. The ${skippedRecords.length} still selected have an identity warning, no owner `
        + "or no card: open each by its name."
      : "");
  });
}

function assignTypedOwner(event) {
  event.preventDefault();
  const text = getElement("owner").value.trim();
  const people = roster.filter((person) => [person.id, person.name, formatPerson(person)].includes(text));
  if (people.length !== 1) return showMessage("Choose one person from the roster.");
  document.activeElement.blur();
  if (displayedRecord) saveChange(displayedRecord, "owner", people[0].id);
}

const NAVIGATION_STEPS = { arrowdown: 1, arrowright: 1, j: 1, arrowup: -1, arrowleft: -1, k: -1 };
const DETAIL_ACTIONS = {
  a: () => decideDisplayedRecord("ok"),
  r: () => decideDisplayedRecord("reject"),
  u: () => decideDisplayedRecord(null),
  0: (record) => saveChange(record, "eyes", null),
  t: (record) => enqueueTask(() => rotatePhoto(record)),
  f: (record) => enqueueTask(() => detectFaces(record)),
  "+": () => stage.zoom(ZOOM_STEP),
  "=": () => stage.zoom(ZOOM_STEP),
  "-": () => stage.zoom(1 / ZOOM_STEP),
};
const GRID_ACTIONS = {
  a: () => decideGridSelection("ok"),
  r: () => decideGridSelection("reject"),
  u: () => decideGridSelection(null),
  s: () => grid.setSelection(listedRecords),
};

function handleKey(event) {
  const key = event.key?.toLowerCase();  // choosing from a datalist sends an event without a key
  if (event.ctrlKey || event.metaKey || event.altKey || isRefusalDialogOpen()) return;
  if (event.target.matches("select, input:not([type=checkbox])")) {
    if (event.target.id === "search" && (key === "enter" || key === "arrowdown")) event.target.blur();
    return;
  }
  if (key in NAVIGATION_STEPS && !isGridView()) {
    event.preventDefault();
    const nextRecord = listedRecords[listedRecords.indexOf(selectedRecord) + NAVIGATION_STEPS[key]];
    if (nextRecord) selectRecord(nextRecord);
    return;
  }
  if (event.repeat) return;  // a key that is held down must not approve one photo after another
  if (key === "r") event.preventDefault();  // or it would be typed into the refusal's note
  if (key === "g") setView(isGridView() ? "detail" : "grid");
  else if (isGridView()) GRID_ACTIONS[key]?.();
  else if (displayedRecord && key in DETAIL_ACTIONS) DETAIL_ACTIONS[key](displayedRecord);
  else if (displayedRecord) stage.chooseFace(key - 1);
}

function bindControls() {
  document.addEventListener("keydown", handleKey);
  for (const button of getElement("actions").children) {
    button.onclick = () => displayedRecord && DETAIL_ACTIONS[button.dataset.key](displayedRecord);
  }
  for (const button of getElement("views").children) button.onclick = () => setView(button.dataset.view);
  for (const button of getElement("filters").children) {
    button.onclick = () => {
      filterName = button.dataset.filter;
      applyFilters();
    };
  }
  getElement("fault-filter").onchange = ({ target }) => {
    target.blur();
    applyFilters();
  };
  getElement("only-fault").onchange = applyFilters;
  getElement("search").oninput = applyFilters;
  getElement("select-all").onclick = GRID_ACTIONS.s;
  getElement("select-none").onclick = () => grid.setSelection([]);
  getElement("approve-selected").onclick = GRID_ACTIONS.a;
  getElement("refuse-selected").onclick = GRID_ACTIONS.r;
  getElement("undo-selected").onclick = GRID_ACTIONS.u;
  getElement("assignment").onsubmit = assignTypedOwner;
  getElement("unassign").onclick = () => displayedRecord && saveChange(displayedRecord, "owner", null);
}

async function loadOverview() {
  const overview = await fetchJson("records");
  getElement("directory").textContent = overview.directory;
  roster = overview.roster;
  setChildren(getElement("roster"), (roster ?? []).map((person) => new Option("", formatPerson(person))));
  setRefusalFaults(overview.refusalFaults);
  for (const record of overview.records) {
    record.row = createElement("li", { onclick: () => selectRecord(record) });
    recordsById.set(record.id, record);
    renderRow(record);
  }
  filterName = overview.records.some(FILTERS.review) ? "review" : "all";
  applyFilters();
}

bindControls();
enqueueTask(loadOverview);
