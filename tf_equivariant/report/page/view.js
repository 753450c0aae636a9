// The view's state: which groups are open, and what is selected. None of it is saved or undone.
//
// The list of images changes only when the user does something. News from another tab, a file or
// the classifier repaints it, and offers the newer list. So a label goes to what was on show.

import { data } from "./data.js";
import { everyGroup } from "./groups.js";
import { backend, work } from "./work.js";

/** @typedef {import("./groups.js").Group} Group */

export const PAGE_SIZE = 200;

export const view = {
  /** The keys of the open groups. Several clusters can be open at once. */
  keys: [`cluster ${data.sizes.findIndex(Boolean)}`],
  shown: /** @type {Group[]} */ ([]),
  /** Their images, as they were last listed. */
  rows: /** @type {number[]} */ ([]),
  page: 0,
  selection: /** @type {Set<number>} */ (new Set()),
  /** The row that was last chosen, or −1. */
  cursor: -1,
  upright: false,
  hideLabelled: false,
  /** Whether the selected image is shown at full size, in place of the gallery. */
  enlarged: false,
  /** Whether listing the images again would change this page. */
  isOutdated: false,
  /** Whether the list was made while newer predictions were on their way. */
  awaitsFit: false,
};

/** The search, the filter and the order. `filters.js` sets both. */
export const sieve = {
  apply: (/** @type {number[]} */ rows) => rows,
  clear: () => {},
};

/** @type {(() => void)[]} */
export const painters = [];

/** @param {number[]} rows */
export const pageOf = (rows = view.rows) =>
  rows.slice(view.page * PAGE_SIZE, (view.page + 1) * PAGE_SIZE);

/** @param {string} kind */
export const isOpen = (kind) => view.keys[0].split(" ")[0] === kind;

/** Draws everything again, with the same images. */
export function refresh() {
  const groups = everyGroup();
  view.shown = view.shown.map((group) => groups.get(group.key) ?? group);
  view.enlarged &&= view.selection.size === 1;
  for (const paint of painters) paint();
}

/** Lists the open groups' images again. @param {number[]} pinned Rows that must be among them. */
export function relist(pinned = []) {
  const groups = everyGroup();
  view.shown = view.keys.flatMap((key) => groups.get(key) ?? []);
  // If a cluster opened instead, the next word that was typed would name it.
  if (!view.shown.length) view.shown = [...groups.values()].slice(0, 1);
  view.keys = view.shown.map((group) => group.key);
  const rows = listing();
  const listed = new Set(pinned.length || view.selection.size ? rows : []);
  const missing = pinned.filter((row) => !listed.has(row));
  view.rows = [...missing, ...rows];
  // Hidden images are deselected, so that no edit can reach them.
  view.selection = new Set([...missing, ...[...view.selection].filter((row) => listed.has(row))]);
  if (!view.selection.has(view.cursor)) view.cursor = [...view.selection][0] ?? -1;
  const at = view.cursor < 0 ? view.page * PAGE_SIZE : view.rows.indexOf(view.cursor);
  view.page = Math.floor(Math.max(0, Math.min(at, view.rows.length - 1)) / PAGE_SIZE);
  view.isOutdated = false;
  view.awaitsFit = backend.isFitting?.() ?? false;
  refresh();
}

/** Opens groups, and selects these rows in them. @param {string[]} keys @param {number[]} selected */
export function show(keys, selected = []) {
  if (keys.join() !== view.keys.join()) Object.assign(view, { rows: [], page: 0 });
  Object.assign(view, { keys, selection: new Set(selected), cursor: selected[0] ?? -1 });
  relist(selected);
}

/** Selects rows of the present list, and turns to the cursor's page. @param {number[]} rows */
export function select(rows, cursor = rows[0] ?? -1) {
  Object.assign(view, { selection: new Set(rows), cursor });
  if (cursor >= 0) view.page = Math.floor(view.rows.indexOf(cursor) / PAGE_SIZE);
  refresh();
}

/** Selects an image where it is listed, or else in its cluster. @param {number} row */
export function reveal(row) {
  if (view.rows.includes(row)) return select([row]);
  sieve.clear();
  view.hideLabelled &&= !work.labels[row];
  show([`cluster ${work.clusters[row]}`], [row]);
}

/** Shows news that the user did not cause. */
export function showNews() {
  const isAwaited = view.awaitsFit && !backend.isFitting?.();
  const followsFit = ["predicted", "suggested", "mistakes"].some(isOpen);
  const isIdle = !view.selection.size && followsFit;
  if (isIdle && (isAwaited || !view.rows.length)) return relist();
  view.awaitsFit &&= !isAwaited;
  const groups = everyGroup();
  view.shown = view.shown.map((group) => groups.get(group.key) ?? group);
  // Suggestions are listed again after each label anyway.
  const isInQueue = isOpen("suggested") && view.cursor >= 0;
  view.isOutdated = !isInQueue && pageOf(listing()).join() !== pageOf().join();
  refresh();
}

function listing() {
  let rows = view.shown.flatMap((group) => group.rows());
  if (isOpen("suggested")) {
    // Those that have been passed stay where they are, with their labels.
    const passed = view.rows.filter(
      (row, at) => work.labels[row] || at <= view.rows.indexOf(view.cursor),
    );
    rows = [...new Set([...passed, ...rows])];
  }
  const hides = view.hideLabelled && !isOpen("label") && !isOpen("mistakes");
  return sieve.apply(hides ? rows.filter((row) => !work.labels[row]) : rows);
}
