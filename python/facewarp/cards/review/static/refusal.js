// The dialog that asks for the reasons of a refusal.

import { createElement, getElement } from "./dom.js";

const dialog = getElement("refusal");

export const isRefusalDialogOpen = () => dialog.open;

export function setRefusalFaults(faults) {
  getElement("refusal-faults").replaceChildren(...faults.map((fault) =>
    createElement("label", {}, createElement("input", { type: "checkbox", value: fault }), fault)));
}

// Resolves to {faults, note}, or to null if the dialog is cancelled. The faults that all `records` share start checked.
export function promptForRefusal(records) {
  const checkboxes = [...getElement("refusal-faults").querySelectorAll("input")];
  for (const checkbox of checkboxes) checkbox.checked = records.every(({ faults }) => faults.includes(checkbox.value));
  getElement("refusal-title").textContent = `Refuse ${records.length > 1 ? `${records.length} photos` : records[0].label}`;
  getElement("refusal-note").value = "";
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue !== "refuse" ? null : {
      faults: checkboxes.filter(({ checked }) => checked).map(({ value }) => value),
      note: getElement("refusal-note").value,
    });
  });
}
