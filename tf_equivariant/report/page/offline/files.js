// Saves and loads label files. With no Python at hand, the report reads only plain tables of `id`
// and `label`. It gives what the verbs would, and refuses whatever it cannot be sure of.

import { data } from "../data.js";
import { counted, say } from "../dom.js";
import { downloadTable } from "../table.js";
import { refresh, relist } from "../view.js";
import { classKey, cleanLabel, usualSpelling, work } from "../work.js";
import { change, labelOf, markSaved, notInPage, now, syncWithOtherTabs } from "./changes.js";
import { inDataSet, plainId } from "./identity.js";

const LABEL_HEADINGS = ["label", "labels", "class", "category"];

export function saveLabels() {
  syncWithOtherTabs();
  /** @type {[string, string][]} */
  const pairs = data.ids.map((id, row) => [id, work.labels[row]]);
  const labelled = [...pairs, ...notInPage()].filter(([, label]) => label);
  if (!labelled.length) return say("There are no labels to save yet.");
  downloadTable(labelled, "labels.csv");
  markSaved();
  refresh();
  say(`Saved ${counted(labelled.length, "label")} as labels.csv, among your downloads.`);
}

/**
 * Adds a file's labels to the work. Those that it replaces are kept for review.
 * @param {File} file
 */
export async function loadLabels(file) {
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer());
    const rows = readTable(text);
    syncWithOtherTabs();
    const labels = labelsOfRows(rows.filter(({ predicted }) => !predicted));
    const absent = [...labels.keys()].filter((id) => !inDataSet(id));
    const here = labels.size - absent.length;
    if (!here) throw new Error(`it labels none of these images, whose ids are like ${data.ids[0]}`);
    const saved = now();
    const differing = [...labels].filter(([id, label]) => label !== labelOf(id));
    const edits = new Map(
      differing.map(([id, label]) => [id, { label, source: "file", saved, replaced: labelOf(id) }]),
    );
    const replaced = differing.filter(([id]) => labelOf(id)).length;
    const predicted = rows.filter((row) => row.predicted).length;
    if (edits.size) change({ edits });
    const sentences = [
      `Loaded ${counted(here, "label")} from ${file.name}.`,
      replaced && `That replaced ${counted(replaced, "label")}.`,
      predicted && `Skipped ${counted(predicted, "row")} whose source is “predicted”.`,
      absent.length && `This set lacks ${counted(absent.length, "image")}, such as ${absent[0]}.`,
    ];
    say(sentences.filter(Boolean).join(" "));
    relist();
  } catch (error) {
    const unreadable = error instanceof TypeError || !(error instanceof Error);
    say(`${file.name} was not loaded: ${unreadable ? "save it as CSV UTF-8" : error.message}.`);
  }
}

/**
 * Returns a table's labels by id. Like the verbs, it refuses two labels for one image.
 * @param {{id: string, label: string}[]} rows
 */
function labelsOfRows(rows) {
  const known = [...notInPage().map(([id]) => id), ...data.ids];
  const [exact, byPlainId] = [new Set(known), new Map(known.map((id) => [plainId(id), id]))];
  /** By class, its spelling in the file, and here. @type {Map<string, [string, string]>} */
  const spellings = new Map();
  /** @type {Map<string, string>} */
  const labels = new Map();
  for (const row of rows) {
    const id = exact.has(row.id) ? row.id : (byPlainId.get(plainId(row.id)) ?? row.id);
    const written = cleanLabel(row.label);
    if (!id || !written) continue;
    const [first, label] = spellings.get(classKey(written)) ?? [written, usualSpelling(written)];
    if (first !== written)
      throw new Error(`“${written}” is “${first}” elsewhere; spell it one way`);
    spellings.set(classKey(written), [first, label]);
    const other = labels.get(id) ?? label;
    if (other !== label) throw new Error(`${id} is labelled “${other}” and “${label}”; keep one`);
    labels.set(id, label);
  }
  return labels;
}

/**
 * Returns the rows below the heading. Throws an error that says what is wrong.
 * @param {string} text
 * @returns {{id: string, label: string, predicted: boolean}[]}
 */
function readTable(text) {
  for (const delimiter of ",;\t|") {
    const rows = splitRows(text, delimiter) ?? [];
    const headings = rows.map((row) => row.map((cell) => cell.toLowerCase()));
    const isLabel = (/** @type {string} */ cell) => LABEL_HEADINGS.includes(cell);
    const top = headings.findIndex((row) => row.includes("id") && row.some(isLabel));
    if (top < 0) continue;
    const filled = [...headings[top].keys()].filter(
      (at) => isLabel(headings[top][at]) && rows.some((row, line) => line > top && row[at]),
    );
    const label = filled.find((at) => headings[top][at] === "label") ?? filled[0];
    if (filled.length > 1 && headings[top][label] !== "label") {
      throw new Error("several columns could hold the labels; head one of them label");
    }
    const id = headings[top].indexOf("id");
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
