// The label file: a CSV of `id` and `label`, as the verbs write and read it.

import { make } from "./dom.js";

const LABEL_HEADINGS = ["label", "labels", "class", "category"];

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

/**
 * Returns the rows below the heading. Throws an error that says what is wrong.
 * @param {string} text
 * @returns {{id: string, label: string, predicted: boolean}[]}
 */
export function readTable(text) {
  for (const delimiter of ",;\t|") {
    const rows = splitRows(text, delimiter) ?? [];
    const headings = rows.map((row) => row.map((cell) => cell.toLowerCase()));
    const isLabel = (/** @type {string} */ cell) => LABEL_HEADINGS.includes(cell);
    const top = headings.findIndex((row) => row.includes("id") && row.some(isLabel));
    if (top < 0) continue;
    const [id, label] = [headings[top].indexOf("id"), headings[top].findIndex(isLabel)];
    const source = headings[top].indexOf("source");
    const plain = (cell = "") => cell.replace(/^'(?=\s*[=+\-@'])/, "");
    return rows
      .filter((_, at) => at > top && headings[at].join() !== headings[top].join())
      .map((row) => ({
        id: plain(row[id]),
        label: plain(row[label]),
        predicted: row[source] === "predicted",
      }));
  }
  throw new Error("it needs columns headed id and label, and every quote closed");
}

/**
 * Returns null if the quotes do not fit this delimiter.
 * @param {string} text @param {string} delimiter
 */
function splitRows(text, delimiter) {
  const bare = `[^"${delimiter}\\r\\n][^${delimiter}\\r\\n]*`;
  const cell = new RegExp(
    ` *(?! )(?:"((?:[^"]|"")*)" *|(${bare})?)([${delimiter}]|\\r\\n?|\\n|$)`,
    "y",
  );
  /** @type {string[][]} */
  const rows = [[]];
  for (;;) {
    const found = cell.exec(text);
    if (!found) return null;
    rows[rows.length - 1].push((found[1]?.replaceAll('""', '"') ?? found[2] ?? "").trim());
    if (!found[3]) return rows;
    if (found[3] !== delimiter) rows.push([]);
  }
}
