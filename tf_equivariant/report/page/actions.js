// The user's actions: labelling, accepting and rejecting predictions, and merging and splitting.

import { data } from "./data.js";
import { say } from "./dom.js";
import { moveCursor } from "./gallery.js";
import { clusterGroups, found, labelGroups } from "./groups.js";
import { clusterNames, targetRows } from "./target.js";
import { isOpen, relist, select, show, sieve, view } from "./view.js";
import { backend, classKey, cleanLabel, labelCounts, usualSpelling, work } from "./work.js";

/** @param {import("./work.js").Action} action */
const perform = (action) =>
  backend.perform(action, { keys: view.keys, selected: [...view.selection] });

/** Returns the open cluster, if there is just one and nothing in it is selected. */
export const wholeCluster = () =>
  isOpen("cluster") && view.keys.length === 1 && !view.selection.size ? view.shown[0] : null;

/** Does what `describeTarget` has said. @param {string} typed */
export function applyLabel(typed) {
  const [label, rows, { name = "" }] = [cleanLabel(typed), targetRows(), view.shown[0]];
  if (!typed.trim()) {
    if (isOpen("predicted") && rows.length) labelSelection(name, "accepted");
    else if (isOpen("mistakes")) confirmLabels(rows);
  } else if (!label) say(`“${typed}” would be read as no label; choose another.`);
  else if (view.selection.size) labelSelection(usualSpelling(label), "selection");
  else if (rows.length) nameClusters(rows, usualSpelling(label));
  else if (isOpen("label")) rename(name, label);
  else say("Nothing was labelled. Select images first; Ctrl+A selects the page.");
}

/** @param {string} label @param {string} inBulk The source, if several images are selected. */
function labelSelection(label, inBulk) {
  const rows = [...view.selection];
  perform({ kind: "label", rows, label, source: rows.length > 1 ? inBulk : "single" });
  moveOn(rows);
}

/** @param {number[]} rows */
function confirmLabels(rows) {
  for (const label of new Set(rows.map((row) => work.labels[row]))) {
    const some = rows.filter((row) => work.labels[row] === label);
    if (label) perform({ kind: "label", rows: some, label, source: "checked" });
  }
  moveOn(rows);
}

/** After one image, selects the one that followed it. @param {number[]} done */
function moveOn(done) {
  const after = done.length === 1 ? view.rows.slice(view.rows.indexOf(done[0]) + 1) : [];
  const next = isOpen("suggested") ? after.find((row) => !work.labels[row]) : after[0];
  show(view.keys, next === undefined ? [] : [next]);
}

/** @param {number[]} rows @param {string} label */
function nameClusters(rows, label) {
  perform({ kind: "label", rows, label, source: "cluster", replaces: clusterNames() });
  if (wholeCluster()) stepGroup(1);
  else show(view.keys);
}

/** @param {string} old @param {string} typed */
function rename(old, typed) {
  // Typing a label's own name in another case changes its spelling.
  const label = classKey(typed) === classKey(old) ? typed : usualSpelling(typed);
  if (label === old) return;
  perform({ kind: "rename", old, label });
  show([`label ${label}`]);
}

/** Rejects the selected predictions; or in any other group, removes the selected labels. */
export function removeLabels() {
  const rows = [...view.selection];
  if (isOpen("predicted") && rows.length) {
    perform({ kind: "reject", rows, label: view.shown[0].name ?? "" });
    return moveOn(rows);
  }
  const labelled = rows.filter((row) => work.labels[row]);
  if (!labelled.length) return;
  perform({ kind: "label", rows: labelled, label: "", source: "selection" });
  relist();
}

export function merge() {
  const [{ cluster, key }, ...others] = view.shown;
  if (cluster === undefined || !others.length) return say("Ctrl-click two or more clusters first.");
  perform({ kind: "move", rows: others.flatMap((group) => group.rows()), cluster });
  show([key]);
}

/** Makes a cluster of the selection; or with none, of one half of the open cluster. */
export function split() {
  const whole = wholeCluster();
  const rows = whole ? smallerHalf(whole.rows()) : [...view.selection];
  if (!rows.length) return say("Select the images to split off.");
  const cluster = Math.max(data.unused, (clusterGroups().at(-1)?.cluster ?? 0) + 1);
  perform({ kind: "move", rows, cluster });
  show([`cluster ${cluster}`]);
}

/** Divides rows by k-means on the map, with k = 2. @param {number[]} rows */
function smallerHalf(rows) {
  const centre = (/** @type {number[]} */ some) =>
    [0, 1].map((axis) => some.reduce((sum, row) => sum + data.places[row][axis], 0) / some.length);
  const away = (/** @type {number} */ row, /** @type {number[]} */ [x, y]) =>
    Math.hypot(data.places[row][0] - x, data.places[row][1] - y);
  const middle = centre(rows);
  // The second centre does not start at the farthest image, which may be an outlier.
  const far = rows.slice().sort((a, b) => away(b, middle) - away(a, middle))[rows.length >> 2];
  let [a, b] = [centre([far]), middle];
  let halves = [rows, rows];
  for (let round = 0; round < 20; round++) {
    halves = [true, false].map((side) => rows.filter((r) => away(r, a) < away(r, b) === side));
    if (!halves[0].length) break;
    [a, b] = halves.map(centre);
  }
  return halves.sort((one, other) => one.length - other.length)[0];
}

/** Opens another class if one is open, and otherwise another cluster. @param {number} step */
export function stepGroup(step) {
  const kind = ["label", "predicted"].find(isOpen);
  const keys = kind
    ? labelGroups().map(({ name }) => `${kind} ${name}`)
    : clusterGroups().map(({ key }) => key);
  const at = keys.indexOf(view.keys[0]);
  show([keys[at < 0 ? 0 : Math.max(0, Math.min(at + step, keys.length - 1))] ?? "all"]);
}

/** Gives the selection the label with this number key. @param {number} digit */
export function applyKey(digit) {
  const label = work.numberKeys[digit - 1];
  if (!view.selection.size) moveCursor(0, 0);
  else if (labelCounts().has(label)) labelSelection(label, "selection");
}

/** Opens an image with its neighbours, and selects them all. */
export async function openNeighbours() {
  const [row, { rows }] = [view.cursor, view];
  if (row < 0) return;
  const near = await backend.neighbours(row);
  // The user may have gone on meanwhile, or the key may have been the start of a word.
  if (view.cursor !== row || view.rows !== rows || document.activeElement?.id === "name") return;
  found.neighbours = [row, ...near];
  sieve.clear();
  show(["neighbours"]);
  select(view.rows);
}
