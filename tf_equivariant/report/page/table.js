// The label file: a CSV of `id` and `label`, as the verbs write it.

import { make } from "./dom.js";

/** @param {[string, string][]} pairs @param {string} name */
export function downloadTable(pairs, name) {
  const href = URL.createObjectURL(new Blob([writeTable(pairs)], { type: "text/csv" }));
  make("a", { href, download: name }).click();
}

/** @param {[string, string][]} pairs */
function writeTable(pairs) {
  /** @param {string} text */
  const cell = (text) => {
    // The apostrophe keeps a spreadsheet from running the text as a formula.
    const safe = /^\s*[=+\-@']/.test(text) ? `'${text}` : text;
    return /[",;\t|\r\n]/.test(safe) ? `"${safe.replaceAll('"', '""')}"` : safe;
  };
  const text = [["id", "label"], ...pairs].map((pair) => `${pair.map(cell).join()}\r\n`).join("");
  return /^\p{ASCII}*$/u.test(text) ? text : `\ufeff${text}`;
}
