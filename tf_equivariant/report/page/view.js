// The view's state: which groups are open, and what is selected. None of it is saved or undone.

import { data } from "./data.js";
import { store } from "./store.js";
import { work } from "./work.js";

/**
 * @typedef {object} Group
 * @property {string} key
 * @property {string} title
 * @property {number[]} rows
 * @property {number} [cluster]
 * @property {string} [name] The label that most of its rows have.
 */

export const view = {
  /** The keys of the open groups. Several clusters can be open at once. */
  keys: /** @type {string[]} */ ([]),
  /** The images inside a lasso, or an image's neighbours. */
  found: /** @type {Group} */ ({ key: "found", title: "", rows: [] }),
  selection: /** @type {Set<number>} */ (new Set()),
  /** The row that was last chosen, or −1. */
  cursor: -1,
  upright: false,
  hideLabelled: false,
  // `refresh` works out the rest.
  clusters: /** @type {Group[]} */ ([]),
  labels: /** @type {Group[]} */ ([]),
  queues: /** @type {Group[]} */ ([]),
  shown: /** @type {Group[]} */ ([]),
  rows: /** @type {number[]} */ ([]),
};

/** @type {(() => void)[]} */
export const painters = [];

/** Draws everything again, after any change. */
export function refresh() {
  view.clusters = [...rowsBy(work.clusters)]
    .sort(([a], [b]) => a - b)
    .map(([cluster, rows]) => {
      const { name, likely } = commonLabel(rows);
      const title = name ?? data.names[cluster] ?? (likely ? `${likely}?` : `Cluster ${cluster}`);
      return { key: `cluster ${cluster}`, title, rows, cluster, name };
    });
  const byLabel = rowsBy(work.labels);
  const names = new Set([...store.numberKeys, ...[...byLabel.keys()].sort()]);
  view.labels = [...names].flatMap((name) => {
    const rows = byLabel.get(name);
    return name && rows ? [{ key: `label ${name}`, title: name, rows, name }] : [];
  });
  view.queues = [
    { key: "suggested", title: "Suggested", rows: data.suggested },
    { key: "outliers", title: "Outliers", rows: data.outliers },
    { key: "unlabelled", title: "Unlabelled", rows: byLabel.get("") ?? [] },
  ];
  const groups = [...view.clusters, ...view.labels, ...view.queues, view.found];
  view.shown = groups.filter((group) => view.keys.includes(group.key));
  if (!view.shown.length) view.shown = view.clusters.slice(0, 1);
  view.keys = view.shown.map((group) => group.key);
  view.rows = view.shown
    .flatMap((group) => group.rows)
    .filter((row) => !(view.hideLabelled && work.labels[row]));
  // Hidden images are deselected, so that no edit can reach them.
  view.selection = new Set(view.rows.filter((row) => view.selection.has(row)));
  for (const paint of painters) paint();
}

/** @param {string[]} keys @param {number[]} selected */
export function show(keys, selected = []) {
  view.keys = keys;
  view.selection = new Set(selected);
  view.cursor = selected[0] ?? -1;
  refresh();
}

/** @param {string} title @param {number[]} rows @param {number[]} selected */
export function showFound(title, rows, selected = []) {
  view.found = { key: "found", title, rows };
  show(["found"], selected);
}

/** Shows an image in its cluster, and selects it. @param {number} row */
export function reveal(row) {
  // A hidden image cannot be selected, and the next label would go to its whole cluster.
  if (work.labels[row]) view.hideLabelled = false;
  show([`cluster ${work.clusters[row]}`], [row]);
}

/**
 * @template T
 * @param {T[]} values One for each row.
 */
function rowsBy(values) {
  /** @type {Map<T, number[]>} */
  const groups = new Map();
  for (const row of data.order) {
    const rows = groups.get(values[row]);
    if (rows) rows.push(row);
    else groups.set(values[row], [row]);
  }
  return groups;
}

/**
 * Returns the label that most rows have as `name`, and that of most labelled ones as `likely`.
 * @param {number[]} rows
 */
function commonLabel(rows) {
  const given = rows.map((row) => work.labels[row]).filter(Boolean);
  /** @type {Map<string, number>} */
  const counts = new Map();
  for (const label of given) counts.set(label, (counts.get(label) ?? 0) + 1);
  const [label, count] = [...counts].sort((a, b) => b[1] - a[1])[0] ?? ["", 0];
  return {
    name: 2 * count > rows.length ? label : undefined,
    likely: 2 * count > given.length && count >= 3 ? label : undefined,
  };
}
