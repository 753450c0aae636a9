// Settles differences between the browser's labels and those that the report was given.
//
// The newer decision wins. A label file has no dates, so its content says how new it is: a label
// that the browser never saw was typed into the file, and a label that is missing from a file
// that was saved with it was deleted there.

import { givenLabels, report } from "./data.js";
import { inDataSet } from "./identity.js";
import { decisions } from "./store.js";

/** @typedef {import("./store.js").Decision} Decision */

/** Lets the given labels overrule older decisions; returns whether any decision changed. */
export function reconcile() {
  const older = [...decisions.values()].filter(({ time }) => time < report.made);
  const present = older.filter(({ id }) => inDataSet(id));
  const lastSave = saveBehindGivenLabels(present);
  let changed = false;
  for (const decision of present) {
    const { id, label, saved, earlier } = decision;
    const given = givenLabels.get(id) ?? "";
    // A file cannot express a removal, so the output folder goes on giving the removed label.
    const editedSinceSave = label !== "" && saved > 0 && saved <= lastSave;
    if (given === label || !(editedSinceSave || givenIsNoOlder(decision))) continue;
    const history = { time: report.made, earlier: [...earlier, label], source: "file" };
    decisions.set(id, { ...decision, ...history, label: given, replaced: label });
    changed = true;
  }
  // A report is given no labels of absent images. When one returns, that is not a deletion.
  for (const decision of older.filter(({ id, saved }) => saved && !inDataSet(id))) {
    decisions.set(decision.id, { ...decision, saved: 0, time: decision.time + 1 });
    changed = true;
  }
  return changed;
}

/** Whether the image was given a label that this decision does not supersede. @param {Decision} decision */
function givenIsNoOlder({ id, earlier }) {
  const given = givenLabels.get(id);
  return given !== undefined && !earlier.includes(given);
}

/**
 * Returns the time of the save that the given labels descend from, or 0 if there is none.
 * @param {Decision[]} candidates
 */
function saveBehindGivenLabels(candidates) {
  /** By the time of a save, the labels that were new in it. @type {Map<number, Decision[]>} */
  const saves = new Map();
  for (const decision of candidates) {
    const { label, saved } = decision;
    if (!label || !saved || saved >= report.made) continue;
    if (!saves.has(saved)) saves.set(saved, []);
    saves.get(saved)?.push(decision);
  }
  let [latest, allSaved, allGiven] = [0, 0, 0];
  for (const [time, added] of [...saves].sort(([a], [b]) => a - b)) {
    const given = added.filter(givenIsNoOlder).length;
    allSaved += added.length;
    allGiven += given;
    // Half must be there, since any other file may happen to label a few of the same images.
    if (2 * given >= added.length && 2 * allGiven >= allSaved) latest = time;
  }
  return latest;
}
