// DOM helpers. Users' text is only ever set as text content.

export const getElement = (id) => document.getElementById(id);

export function createElement(tagName, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

// Spreading a long array into `replaceChildren` would exceed the limit on arguments.
export function setChildren(parent, children) {
  const fragment = new DocumentFragment();
  for (const child of children) fragment.append(child);
  parent.replaceChildren(fragment);
}

export function showMessage(text) {
  Object.assign(getElement("message"), { textContent: text, hidden: !text });
}

export function formatStatus({ status, isDecided }) {
  const labels = isDecided
    ? { ok: "approved", review: "held", reject: "refused" }
    : { ok: "ok", review: "to review", reject: "rejected" };
  return labels[status];
}

export function formatSummary(record) {
  const reasons = record.refusalReasons.length ? record.refusalReasons : record.faults;
  return [formatStatus(record), reasons.join(", ")].filter(Boolean).join(": ");
}
