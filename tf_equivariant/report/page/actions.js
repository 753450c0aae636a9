// The user's actions: labelling, merging and splitting clusters, and saving and loading labels.

import { data } from "./data.js";
import { counted, say } from "./dom.js";
import { moveCursor } from "./gallery.js";
import { inDataSet, plainId } from "./identity.js";
import { wholeCluster } from "./panels.js";
import { decisions, store } from "./store.js";
import { downloadTable, readTable } from "./table.js";
import { refresh, show, view } from "./view.js";
import { change, editAll, labelOf, markSaved, now, syncWithOtherTabs, work } from "./work.js";

/** @param {number[]} rows */
const idsOf = (rows) => rows.map((row) => data.ids[row]);
const currentPlace = () => ({ keys: view.keys, selected: [...view.selection] });

/** Returns a function that gives each label its first spelling, since the verbs refuse variants. */
function labelNormaliser() {
  const plain = (/** @type {string} */ name) =>
    name.normalize("NFKC").toLowerCase().replace(/\.+$/, "");
  const known = new Set([...work.labels, ...work.elsewhere.map(([, label]) => label)]);
  const usual = new Map([...known].map((name) => [plain(name), name]));
  return (/** @type {string} */ typed) => {
    const name = typed.normalize("NFC").trim();
    if (!usual.has(plain(name))) usual.set(plain(name), name);
    return data.reserved.includes(name) ? "" : (usual.get(plain(name)) ?? name);
  };
}

/**
 * Labels the selection. With none, it names the open clusters, or renames the open label.
 * @param {string} typed
 */
export function applyLabel(typed) {
  syncWithOtherTabs();
  const name = labelNormaliser()(typed);
  const [group] = view.shown;
  if (!name) say(typed.trim() && `“${typed}” would be read as no label; choose another.`);
  else if (view.selection.size) labelSelection(name);
  else if (group.cluster !== undefined) nameClusters(name);
  // Typing a label's own name in another case changes its spelling.
  else if (group.name)
    rename(group.name, name === group.name ? typed.normalize("NFC").trim() : name);
  // These groups hold images of every kind, so one label is seldom meant for them all.
  else say("Nothing was labelled. Select images first; Ctrl+A selects all.");
}

/** @param {string} label */
function labelSelection(label) {
  const rows = [...view.selection];
  const next = rows.length === 1 ? view.rows[view.rows.indexOf(rows[0]) + 1] : undefined;
  change({ edits: editAll(idsOf(rows), { label }) }, currentPlace());
  say(`Labelled ${counted(rows.length, "image")} “${label}”.`);
  show(view.keys, next === undefined ? [] : [next]);
}

/** Labels the unlabelled images, and those that have only their cluster's name. @param {string} label */
function nameClusters(label) {
  const names = view.shown.map((group) => group.name);
  const all = idsOf(view.rows);
  const hasClusterName = (/** @type {string} */ id) =>
    decisions.get(id)?.byCluster && names.includes(labelOf(id));
  const ids = all.filter((id) => !labelOf(id) || hasClusterName(id));
  if (ids.length) change({ edits: editAll(ids, { label, byCluster: true }) }, currentPlace());
  const kept = all.filter((id) => labelOf(id) !== label).length;
  const others = ` ${counted(kept, "other")} kept a different label; select images to relabel them.`;
  say(`Labelled ${counted(ids.length, "image")} “${label}”.${kept ? others : ""}`);
  if (wholeCluster()) stepCluster(1);
  else show(view.keys);
}

/** Renames a label on every image, shown or not. @param {string} old @param {string} label */
function rename(old, label) {
  const ids = [...data.ids, ...work.elsewhere.map(([id]) => id)].filter(
    (id) => labelOf(id) === old,
  );
  const edits = new Map(ids.map((id) => [id, { label, byCluster: decisions.get(id)?.byCluster }]));
  const keys = store.numberKeys;
  const numberKeys = keys.includes(label) ? keys : keys.map((key) => (key === old ? label : key));
  change({ edits, numberKeys }, currentPlace());
  say(`Renamed “${old}” to “${label}” on ${counted(ids.length, "image")}.`);
  show([`label ${label}`]);
}

export function removeLabels() {
  const rows = [...view.selection].filter((row) => work.labels[row]);
  if (!rows.length) return;
  change({ edits: editAll(idsOf(rows), { label: "" }) }, currentPlace());
  say(`Removed ${counted(rows.length, "label")}.`);
  refresh();
}

/** @param {number[]} rows @param {number} cluster */
function moveToCluster(rows, cluster) {
  const clusters = work.clusters.slice();
  for (const row of rows) clusters[row] = cluster;
  change({ clusters }, currentPlace());
}

export function merge() {
  const [{ cluster, key }, ...others] = view.shown;
  if (cluster === undefined || !others.length) return say("Ctrl-click two or more clusters first.");
  const rows = others.flatMap((group) => group.rows);
  moveToCluster(rows, cluster);
  say(`Merged ${counted(others.length, "cluster")} into cluster ${cluster}.`);
  show([key]);
}

/** Makes a cluster of the selection; or with none, of one half of the open cluster. */
export function split() {
  const whole = wholeCluster();
  const rows = whole ? smallerHalf(whole.rows) : [...view.selection];
  if (!rows.length) return say("Select the images to split off.");
  const cluster = view.clusters.reduce((n, g) => Math.max(n, (g.cluster ?? 0) + 1), data.unused);
  moveToCluster(rows, cluster);
  say(`Moved ${counted(rows.length, "image")} to a new cluster, ${cluster}.`);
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

/** @param {number} step */
export function stepCluster(step) {
  const at = view.clusters.findIndex((group) => group.key === view.keys[0]);
  const next = at < 0 ? 0 : Math.max(0, Math.min(at + step, view.clusters.length - 1));
  show([view.clusters[next].key]);
}

/** Gives the selection the label with this number key. @param {number} digit */
export function applyKey(digit) {
  const group = view.labels.find(({ name }) => name === store.numberKeys[digit - 1]);
  if (!view.selection.size) moveCursor(0, 0);
  else if (group) applyLabel(group.title);
}

export function saveLabels() {
  syncWithOtherTabs();
  /** @type {[string, string][]} */
  const pairs = data.ids.map((id, row) => [id, work.labels[row]]);
  const labelled = [...pairs, ...work.elsewhere].filter(([, label]) => label);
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
      differing.map(([id, label]) => [id, { label, saved, replaced: labelOf(id) }]),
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
    refresh();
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
  const known = [...work.elsewhere.map(([id]) => id), ...data.ids];
  const [exact, byPlainId] = [new Set(known), new Map(known.map((id) => [plainId(id), id]))];
  const spell = labelNormaliser();
  /** @type {Map<string, string>} */
  const labels = new Map();
  for (const row of rows) {
    const id = exact.has(row.id) ? row.id : (byPlainId.get(plainId(row.id)) ?? row.id);
    const label = spell(row.label);
    if (!id || !label) continue;
    const other = labels.get(id) ?? label;
    if (other !== label) throw new Error(`${id} is labelled “${other}” and “${label}”; keep one`);
    labels.set(id, label);
  }
  return labels;
}
