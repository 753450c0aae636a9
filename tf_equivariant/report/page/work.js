// The user's labels and clusters, the changes to them, and the undo history.

import { data, givenLabels } from "./data.js";
import { rowOfId } from "./identity.js";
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

/** @typedef {{label: string, byCluster?: boolean, replaced?: string, saved?: number}} Edit */
/** @typedef {{keys: string[], selected: number[]}} Place What was open, and selected. */
/** @typedef {{edits?: Map<string, Edit>, clusters?: number[], numberKeys?: string[]}} Change */
/** @typedef {{forward: Change, back: Change, place?: Place}} Step */

const MAX_UNDO_STEPS = 200;
const NUMBER_KEYS = 9;
/** @type {Step[]} */
const past = [];
/** @type {Step[]} */
const future = [];

export const work = {
  /** Each row's label, or "". */
  labels: data.labels,
  /** The ids and labels of images that are not shown. */
  elsewhere: data.elsewhere,
  clusters: data.clusters,
};

export const canUndo = () => past.length > 0;
export const canRedo = () => future.length > 0;
/** Each returns where the step was taken, if that is known. */
export const undo = () => moveInHistory(past, future);
export const redo = () => moveInHistory(future, past);

/** @param {string} id */
export const labelOf = (id) => decisions.get(id)?.label ?? givenLabels.get(id) ?? "";

/** Returns the same edit for each id. @param {string[]} ids @param {Edit} edit */
export const editAll = (ids, edit) => new Map(ids.map((id) => [id, edit]));

/** Makes a change that can be undone. @param {Change} forward @param {Place} [place] */
export function change(forward, place) {
  readRecords();
  const ids = [...(forward.edits?.keys() ?? [])];
  const before = ids.map((id) => {
    const { byCluster, replaced } = decisions.get(id) ?? {};
    return /** @type {const} */ ([id, { label: labelOf(id), byCluster, replaced }]);
  });
  const back = {
    edits: new Map(before),
    clusters: forward.clusters && work.clusters,
    numberKeys: forward.numberKeys && store.numberKeys,
  };
  past.push({ forward, back, place });
  past.splice(0, past.length - MAX_UNDO_STEPS);
  future.length = 0;
  apply(forward);
}

/** Loads what earlier visits have stored. */
export async function restore() {
  readRecords();
  const [clusters] = storedTexts(data.clustersKey);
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
export const now = () => Math.max(Date.now(), data.made + 1);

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
  return place;
}

/** @param {Change} change */
function apply({ edits = new Map(), clusters, numberKeys = store.numberKeys }) {
  const time = now();
  for (const [id, { label, byCluster = false, replaced = "", saved = 0 }] of edits) {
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
      byCluster,
      replaced,
    });
  }
  store.numberKeys = numberKeys;
  derive();
  if (edits.size) writeRecord();
  if (clusters) {
    work.clusters = clusters;
    storeText(data.clustersKey, JSON.stringify(clusters));
  }
}

/** Brings `work` and the number keys up to date with the decisions. */
function derive() {
  work.labels = data.ids.map(labelOf);
  work.elsewhere = [...new Set([...givenLabels.keys(), ...decisions.keys()])].flatMap((id) =>
    rowOfId.has(id) || !labelOf(id) ? [] : [[id, labelOf(id)]],
  );
  // A label keeps its key. A new one takes a free key, or else that of a label that is unused.
  const [inUse, keys] = [new Set(work.labels), store.numberKeys.slice()];
  for (const name of [...inUse].filter((each) => each && !keys.includes(each)).sort()) {
    const at = keys.length < NUMBER_KEYS ? keys.length : keys.findIndex((key) => !inUse.has(key));
    if (at >= 0) keys[at] = name;
  }
  store.numberKeys = keys;
}
