// The user's work, kept for this tab alone and until it is closed. Each part has its own entry, so that one which is
// too large for the browser's store costs no other.

import {$} from "./elements.js";

const unsaved = new Set();
const keyOf = (part) => `structgen ${location.pathname} ${part}`;

export function load(part) {
  try {
    return JSON.parse(sessionStorage.getItem(keyOf(part)));
  } catch {  // The user has barred the store.
    return null;
  }
}

export function save(part, value) {
  try {
    sessionStorage.removeItem(keyOf(part));  // Or an older value would outlast a failure.
    sessionStorage.setItem(keyOf(part), JSON.stringify(value));
    unsaved.delete(part);
  } catch {
    unsaved.add(part);
  }
  const parts = new Intl.ListFormat("en").format(unsaved);
  $("unsaved").textContent = parts && `The browser has no room to keep the ${parts} over a reload.`;
}
