// The report's changes to labels and clusters, which the browser keeps, and their undo history.

import { counted, say } from "../dom.js";
import { assignKeys, renamedKeys, replacedLabels, takesClusterName, work } from "../work.js";
import { givenLabels, report } from "./data.js";
import { inDataSet, rowOfId } from "./identity.js";
import { recoverLegacyLabels } from "./legacy.js";
import { reconcile } from "./reconcile.js";
import {
  decisions,
  fullestSignature,
  parseStored,
  readRecords,
  store,
  storedTexts,
  storeText,
  writeRecord,
} from "./store.js";

/** @typedef {{label: string, source?: string, replaced?: string, saved?: number}} Edit */
/** @typedef {import("../work.js").Place} Place */
/** @typedef {{edits?: Map<string, Edit>, clusters?: number[], numberKeys?: string[]}} Change */
/** @typedef {{forward: Change, back: Change, place?: Place}} Step */

/** @type {Step[]} */
const past = [];
/** @type {Step[]} */
const future = [];

export const storedSteps = () => ({ past: past.length, future: future.length });
/** Each returns where the step was taken, if that is known. */
export const undo = () => moveInHistory(past, future);
export const redo = () => moveInHistory(future, past);

/** @param {string} id */
export const labelOf = (id) => decisions.get(id)?.label ?? givenLabels.get(id) ?? "";

/** Returns the ids and labels of images that are not shown. @returns {[string, string][]} */
export const notInPage = () =>
  [...new Set([...givenLabels.keys(), ...decisions.keys()])].flatMap((id) =>
    rowOfId.has(id) || !labelOf(id) ? [] : [[id, labelOf(id)]],
  );

/** @param {import("../work.js").Action} action @param {Place} place */
export function performInBrowser(action, place) {
  syncWithOtherTabs();
  if (action.kind === "label") {
    const { label, source, replaces = [] } = action;
    // Another tab may just have labelled some of a cluster.
    const rows = action.rows.filter(
      (row) => source !== "cluster" || takesClusterName(row, replaces),
    );
    const [ids, replaced] = [rows.map((row) => report.ids[row]), replacedLabels(rows, label)];
    change({ edits: editAll(ids, { label, source }) }, place);
    const images = counted(rows.length, "image");
    const done = label ? `Labelled ${images} “${label}”` : `Unlabelled ${images}`;
    say(`${done}${replaced && `, replacing ${replaced}`}.`);
  } else if (action.kind === "rename") {
    const { old, label } = action;
    const ids = [...report.ids, ...notInPage().map(([id]) => id)].filter(
      (id) => labelOf(id) === old,
    );
    const edits = new Map(ids.map((id) => [id, { label, source: decisions.get(id)?.source }]));
    change({ edits, numberKeys: renamedKeys(action) }, place);
    say(`Renamed “${old}” to “${label}” on ${counted(ids.length, "image")}.`);
  } else if (action.kind === "move") {
    const clusters = work.clusters.slice();
    for (const row of action.rows) clusters[row] = action.cluster;
    change({ clusters }, place);
    say(`Moved ${counted(action.rows.length, "image")} to cluster ${action.cluster}.`);
  }
}

/** Returns the same edit for each id. @param {string[]} ids @param {Edit} edit */
export const editAll = (ids, edit) => new Map(ids.map((id) => [id, edit]));

/** Makes a change that can be undone. @param {Change} forward @param {Place} [place] */
export function change(forward, place) {
  readRecords();
  const ids = [...(forward.edits?.keys() ?? [])];
  const before = ids.map((id) => {
    const { source, replaced } = decisions.get(id) ?? {};
    return /** @type {const} */ ([id, { label: labelOf(id), source, replaced }]);
  });
  const back = {
    edits: new Map(before),
    clusters: forward.clusters && work.clusters,
    numberKeys: forward.numberKeys && store.numberKeys,
  };
  past.push({ forward, back, place });
  future.length = 0;
  apply(forward);
}

/** Loads what earlier visits have stored. */
export async function restore() {
  readRecords();
  const [clusters] = storedTexts(report.clustersKey);
  work.clusters = parseStored(clusters?.text ?? "") ?? work.clusters;
  const changes = [await recoverLegacyLabels(), reconcile()];
  derive();
  if (changes.includes(true)) writeRecord();
}

/** Loads other tabs' labels. Their clusters are left, since those would change as the user works. */
export function syncWithOtherTabs() {
  readRecords();
  derive();
}

/** Notes that every label is now in a file. */
export function markSaved() {
  const saved = now();
  for (const [id, decision] of decisions) {
    if (!decision.saved) decisions.set(id, { ...decision, saved, time: decision.time + 1 });
  }
  if (decisions.size) writeRecord();
}

/** The page may have been made by a computer whose clock is ahead of this one's. */
export const now = () => Math.max(Date.now(), report.made + 1);

/** @param {Step[]} from @param {Step[]} to */
function moveInHistory(from, to) {
  const step = from.pop();
  if (!step) return;
  const { forward, back, place } = step;
  readRecords();
  // A label that another tab has changed since is not this tab's to undo.
  const edits = [...(back.edits ?? [])].filter(
    ([id]) => labelOf(id) === forward.edits?.get(id)?.label,
  );
  const taken = { ...back, edits: new Map(edits) };
  to.push({ forward: taken, back: forward, place });
  apply(taken);
  say(from === past ? "Undid the last change." : "Redid it.");
  return place;
}

/** @param {Change} change */
function apply({ edits = new Map(), clusters, numberKeys = store.numberKeys }) {
  const time = now();
  for (const [id, { label, source = "file", replaced = "", saved = 0 }] of edits) {
    const old = decisions.get(id);
    const inFiles = [old?.saved ? old.label : "", givenLabels.get(id) ?? ""];
    const earlier = new Set([...(old?.earlier ?? []), ...inFiles]);
    decisions.set(id, {
      id,
      signature: fullestSignature({ id, signature: old?.signature ?? "" }),
      label,
      time: Math.max(time, (old?.time ?? 0) + 1),
      saved,
      earlier: [...earlier].filter((each) => each && each !== label),
      source,
      replaced,
    });
  }
  store.numberKeys = numberKeys;
  derive();
  if (edits.size) writeRecord();
  if (clusters) {
    work.clusters = clusters;
    storeText(report.clustersKey, JSON.stringify(clusters));
  }
}

/** Brings `work` and the number keys up to date with the decisions. */
function derive() {
  work.labels = report.ids.map(labelOf);
  work.sources = report.ids.map((id) => labelOf(id) && (decisions.get(id)?.source ?? "file"));
  work.unseen = notInPage().flatMap(([id, label]) => (inDataSet(id) ? [label] : []));
  work.numberKeys = store.numberKeys = assignKeys(store.numberKeys);
}
