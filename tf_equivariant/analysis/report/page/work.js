// The user's labels and clusters: their changes, their history, and their copy in the browser.

import { data } from "./data.js";
import { byId } from "./dom.js";

/**
 * A change makes new arrays, so an older `Work` stays as it was.
 * @typedef {{labels: string[], clusters: number[], elsewhere: [string, string][]}} Work
 */

const MOST_UNDONE = 200;
/** @type {Work[]} */
const past = [];
/** @type {Work[]} */
const future = [];

/** @type {Work} */
export let work = { labels: data.labels, clusters: data.clusters, elsewhere: data.elsewhere };

export const canUndo = () => past.length > 0;
export const canRedo = () => future.length > 0;
export const undo = () => travel(past, future);
export const redo = () => travel(future, past);

/** @param {Partial<Work>} parts */
export function change(parts) {
  past.push(work);
  past.splice(0, past.length - MOST_UNDONE);
  future.length = 0;
  keep({ ...work, ...parts });
}

/**
 * Returns a copy of `values` that has `value` in these rows.
 * @template T
 * @param {T[]} values @param {Iterable<number>} rows @param {T} value
 */
export function withValue(values, rows, value) {
  const copy = values.slice();
  for (const row of rows) copy[row] = value;
  return copy;
}

/** Takes up what an earlier visit, or another tab, has kept. */
export function restore() {
  try {
    const labels = JSON.parse(localStorage.getItem(data.keys.labels) ?? "null");
    const clusters = JSON.parse(localStorage.getItem(data.keys.clusters) ?? "null");
    work = {
      labels: labels?.rows.map((/** @type {number} */ at) => labels.names[at]) ?? work.labels,
      elsewhere: labels?.elsewhere ?? work.elsewhere,
      clusters: clusters ?? work.clusters,
    };
  } catch {
    warnOfStorage();
  }
  past.length = future.length = 0;
}

/** @param {Work[]} from @param {Work[]} to */
function travel(from, to) {
  const next = from.pop();
  if (!next) return;
  to.push(work);
  keep(next);
}

/** @param {Work} next */
function keep(next) {
  work = next;
  // Numbers are short, and every local file shares a few megabytes.
  const places = new Map([...new Set(work.labels)].map((name, at) => [name, at]));
  const rows = work.labels.map((name) => places.get(name));
  const labels = { names: [...places.keys()], rows, elsewhere: work.elsewhere };
  try {
    localStorage.setItem(data.keys.labels, JSON.stringify(labels));
    localStorage.setItem(data.keys.clusters, JSON.stringify(work.clusters));
  } catch {
    warnOfStorage();
  }
}

function warnOfStorage() {
  byId("unkept", HTMLElement).hidden = false;
  window.onbeforeunload = (event) => canUndo() && event.preventDefault();
}
