// The page's copy of what the server has saved. `work` is that, plus the changes still on their way.

import { data } from "../data.js";
import { assignKeys, takesClusterName, work } from "../work.js";

/**
 * @typedef {object} Change One step of the history.
 * @property {number} number
 * @property {string} key
 * @property {string} time
 * @property {string} text
 * @property {string} undoes The key of the change that it takes back, or "".
 * @property {boolean} isEdit Whether it changed anything.
 * @property {boolean} isFromFile
 */

/**
 * @typedef {object} News What has changed since the version that the page has.
 * @property {boolean} isWhole Whether it replaces all that the page has.
 * @property {string} version
 * @property {[string, string, string, number[]][]} edits A field, value and source, and their rows.
 * @property {string} numberKeys In JSON, or "".
 * @property {Change[]} changes
 */

const REJECTED = "not ";

const blank = () => ({
  version: "",
  labels: data.ids.map(() => ""),
  sources: data.ids.map(() => ""),
  clusters: data.clusters,
  rejected: /** @type {Map<string, Set<number>>} */ (new Map()),
  numberKeys: /** @type {string[]} */ ([]),
  changes: /** @type {Change[]} */ ([]),
});

export const saved = blank();

/** @param {News} news */
export function takeNews({ isWhole, version, edits, numberKeys, changes }) {
  if (isWhole) Object.assign(saved, blank());
  const hasMoves = edits.some(([field]) => field.startsWith("cluster "));
  if (hasMoves) saved.clusters = saved.clusters.slice();
  for (const [field, value, source, rows] of edits) {
    if (field === "label") setLabels(saved, rows, value, source);
    else if (field.startsWith(REJECTED))
      setRejected(saved, rows, field.slice(REJECTED.length), value);
    else for (const row of rows) saved.clusters[row] = value ? Number(value) : data.clusters[row];
  }
  saved.changes.push(...changes);
  Object.assign(saved, { version, numberKeys: JSON.parse(numberKeys || "[]") });
}

/**
 * Sets `work` to what the server will hold once it has these actions.
 * @param {import("../work.js").Action[]} actions @param {string[]} numberKeys
 */
export function foresee(actions, numberKeys = saved.numberKeys) {
  const [{ labels, sources, clusters, rejected }, before] = [saved, { ...work }];
  Object.assign(work, { labels: labels.slice(), sources: sources.slice(), clusters, rejected });
  for (const action of actions) {
    if (action.kind === "label") {
      const { rows, label, source, replaces = [] } = action;
      const isFree = (/** @type {number} */ row) =>
        source === "cluster" ? takesClusterName(row, replaces) : !work.labels[row];
      const isGuarded = source === "cluster" || source === "accepted";
      setLabels(work, isGuarded ? rows.filter(isFree) : rows, label, source);
    } else if (action.kind === "reject") setRejected(work, action.rows, action.label, "1");
    else if (action.kind === "rename") {
      work.labels = work.labels.map((label) => (label === action.old ? action.label : label));
    } else {
      work.clusters = work.clusters.slice();
      for (const row of action.rows) work.clusters[row] = action.cluster;
    }
  }
  // When the server only confirms what was foreseen, all that is `remembered` still holds.
  for (const name of /** @type {const} */ (["labels", "sources"])) {
    if (work[name].every((text, row) => text === before[name][row])) work[name] = before[name];
  }
  work.numberKeys = assignKeys(numberKeys);
}

/**
 * @param {{labels: string[], sources: string[]}} state
 * @param {number[]} rows @param {string} label @param {string} source
 */
function setLabels(state, rows, label, source) {
  for (const row of rows) [state.labels[row], state.sources[row]] = [label, label && source];
}

/**
 * @param {{rejected: Map<string, Set<number>>}} state
 * @param {number[]} rows @param {string} label @param {string} value "" lifts the rejection.
 */
function setRejected(state, rows, label, value) {
  const members = new Set(state.rejected.get(label));
  for (const row of rows) members[value ? "add" : "delete"](row);
  state.rejected = new Map(state.rejected).set(label, members);
}
