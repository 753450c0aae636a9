// The user's work as the page shows it, and the interface of the code that keeps it.

import { data, remembered } from "./data.js";
import { counted, figure } from "./dom.js";

/**
 * @typedef {{kind: "label", rows: number[], label: string, source: string, replaces?: string[]}
 *   | {kind: "reject", rows: number[], label: string}
 *   | {kind: "move", rows: number[], cluster: number}
 *   | {kind: "rename", old: string, label: string}} Action
 * An empty label removes one. `application/actions.py` says what each means.
 */

/** @typedef {{keys: string[], selected: number[]}} Place What was open, and selected. */

/**
 * @typedef {object} Fit The classifier's view of the set.
 * @property {string[]} classes
 * @property {(number | null)[]} recall By class.
 * @property {Int32Array} predicted Each row's index into `classes`, or −1.
 * @property {Float32Array} confidence
 * @property {number[]} disputed Rows whose labels are likely mistakes.
 */

/**
 * @typedef {object} Backend `offline/` and `served/` each provide one.
 * @property {(action: Action, place: Place) => void} perform Updates `work` at once, and says
 *   what was done as soon as that is kept.
 * @property {() => Place | undefined} undo Returns where the step was taken, if that is known.
 * @property {() => void} redo
 * @property {() => {past: number, future: number}} steps How many can be undone, and redone.
 * @property {(file: File) => Promise<void>} load
 * @property {() => void} save
 * @property {(row: number) => Promise<number[]>} neighbours The nearest first.
 * @property {(row: number) => HTMLElement} original The largest picture that there is.
 * @property {(row: number) => string} [thumbnail] Its address, if the page holds no sheets.
 * @property {() => boolean} [isFitting] Whether newer predictions are on their way.
 */

export const backend = /** @type {Backend} */ ({});

/** Its arrays and maps are replaced, never changed, so that `remembered` notices. */
export const work = {
  /** Each row's label, or "". */
  labels: data.ids.map(() => ""),
  /** How each label was given, as the column `source` of `labels.csv` says it. */
  sources: data.ids.map(() => ""),
  clusters: data.clusters,
  /** By label, the rows that are not of it. */
  rejected: /** @type {Map<string, Set<number>>} */ (new Map()),
  /** The labels of images in the set that a sample leaves out. */
  unseen: /** @type {string[]} */ ([]),
  /** The labels of the keys 1 to 9. */
  numberKeys: /** @type {string[]} */ ([]),
  suggested: /** @type {number[]} */ ([]),
  fit: /** @type {Fit | null} */ (null),
};

const NUMBER_KEYS = 9;
const BULK_SOURCES = ["selection", "cluster", "accepted"];
/** The most replaced labels that a sentence names. */
const MOST_NAMED = 3;

/** @param {number} row */
export const isInBulk = (row) => BULK_SOURCES.includes(work.sources[row]);

/** The images of each label, in the whole set. */
export const labelCounts = remembered(
  () => [work.labels, work.unseen],
  () => tally(work.labels.concat(work.unseen)),
);

/** Returns the class that an unlabelled image is predicted to have, or "". @param {number} row */
export function predictionOf(row) {
  const label = work.labels[row] ? "" : (work.fit?.classes[work.fit.predicted[row]] ?? "");
  return work.rejected.get(label)?.has(row) ? "" : label;
}

/** Counts each text but "". @param {string[]} texts */
export function tally(texts) {
  /** @type {Map<string, number>} */
  const counts = new Map();
  for (const text of texts) if (text) counts.set(text, (counts.get(text) ?? 0) + 1);
  return counts;
}

/**
 * A label keeps its key. A new one takes a free key, or else that of a label that is unused.
 * @param {string[]} earlier @param {string} coming A label that is about to be given.
 */
export function assignKeys(earlier, coming = "") {
  const [keys, inUse] = [earlier.slice(), new Set([...labelCounts().keys(), coming])];
  inUse.delete("");
  for (const name of [...inUse].filter((each) => !keys.includes(each)).sort()) {
    const at = keys.length < NUMBER_KEYS ? keys.length : keys.findIndex((key) => !inUse.has(key));
    if (at >= 0) keys[at] = name;
  }
  return keys;
}

/** Returns the number keys after a label is renamed. @param {{old: string, label: string}} names */
export const renamedKeys = ({ old, label }) =>
  work.numberKeys.map((key) => (key === old && !work.numberKeys.includes(label) ? label : key));

/** Whether naming a cluster may label a row. @param {number} row @param {string[]} earlierNames */
export const takesClusterName = (row, earlierNames) =>
  !work.labels[row] || (work.sources[row] === "cluster" && earlierNames.includes(work.labels[row]));

/**
 * Lists the labels that these rows would lose, as in "2 “a” and 1 “b”"; or returns "".
 * @param {number[]} rows @param {string} label
 */
export function replacedLabels(rows, label) {
  const lost = tally(rows.map((row) => work.labels[row]).filter((each) => each !== label));
  const counts = [...lost].sort((a, b) => b[1] - a[1]);
  const parts = counts.slice(0, MOST_NAMED).map(([name, count]) => `${figure(count)} “${name}”`);
  const rest = counts.slice(MOST_NAMED).reduce((sum, [, count]) => sum + count, 0);
  return [...parts, ...(rest ? [counted(rest, "other")] : [])].join(" and ");
}

/** Computes `class_key` of `label_tables.py`. Upper case folds ß and the like. */
export const classKey = (/** @type {string} */ label) =>
  label.normalize("NFKC").toLowerCase().toUpperCase().replace(/\.+$/, "");

/** Computes `clean_label` of `label_tables.py`. @param {string} typed */
export function cleanLabel(typed) {
  const text = typed.normalize("NFC").trim();
  const label = text.replace(/^(-?\p{Nd}+)[.,]0+$/u, "$1");
  return data.reserved.includes(label) ? "" : label;
}

/** Returns a label as its class is already spelled, since the verbs refuse variants. */
export const usualSpelling = (/** @type {string} */ label) =>
  [...labelCounts().keys()].find((name) => classKey(name) === classKey(label)) ?? label;
