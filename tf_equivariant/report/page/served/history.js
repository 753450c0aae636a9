// Undo, redo and the list of changes. The history is on the server, so it outlasts the tab.

import { data } from "../data.js";
import { byId, make } from "../dom.js";
import { painters, refresh } from "../view.js";
import { assignKeys, renamedKeys, work } from "../work.js";
import { listeners, newKey, send, undoneKeys } from "./connection.js";
import { saved } from "./mirror.js";
import { edition } from "./requests.js";

/** @typedef {{key: string, place?: import("../work.js").Place}} Step */

/** Those that were made before this tab opened, and then only its own. @type {Step[]} */
let undoable = [];
/** @type {Step[]} */
let redoable = [];
const historyDialog = byId("changes", HTMLDialogElement);
let listedVersion = "";

export const servedSteps = () => ({ past: undoable.length, future: redoable.length });
export const undoOnServer = () => takeBack(undoable, redoable);
export const redoOnServer = () => takeBack(redoable, undoable);

/** @param {import("../work.js").Action} action @param {import("../work.js").Place} place */
export function performOnServer(action, place) {
  const key = newKey();
  const before = action.kind === "rename" ? renamedKeys(action) : work.numberKeys;
  const ids = "rows" in action ? action.rows.map((row) => data.ids[row]) : undefined;
  const numberKeys = action.kind === "label" ? assignKeys(before, action.label) : before;
  const request = { ...action, key, ids, rows: undefined, keys: numberKeys };
  Object.assign(request, { clustering: edition, seen: saved.version });
  noteStep({ key, place });
  send(request, { action, numberKeys });
}

/** @param {Step} step */
export function noteStep(step) {
  undoable.push(step);
  redoable = [];
}

/** Lets Ctrl+Z reach the changes of earlier visits. */
export function recallSteps() {
  const undone = undoneKeys(saved.changes);
  // An undo and a redo of it leave the first change in force, so that is the one to undo.
  undoable = saved.changes.filter((x) => x.isEdit && !x.undoes && !undone.has(x.key));
}

/** @param {Step[]} from @param {Step[]} to */
function takeBack(from, to) {
  const step = from.pop();
  if (!step) return;
  const key = newKey();
  to.push({ key, place: step.place });
  send({ kind: "undo", key, undone: step.key }, { undoes: step.key });
  return step.place;
}

function paintHistory() {
  if (!historyDialog.open || listedVersion === saved.version) return;
  listedVersion = saved.version;
  const undone = undoneKeys(saved.changes);
  const lines = saved.changes.toReversed().map(({ number, key, time, text, isEdit }) => {
    const onclick = () => {
      const undo = { kind: "undo", key: newKey(), undone: key };
      undoable = undoable.filter((step) => step.key !== key);
      noteStep({ key: undo.key });
      send(undo);
      refresh();
    };
    const button = make("button", {
      textContent: "Undo",
      hidden: !isEdit || undone.has(key),
      onclick,
    });
    const when = new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
    const cells = [String(number), when, text].map((textContent) => make("td", { textContent }));
    return make("tr", {}, ...cells, make("td", {}, button));
  });
  byId("changeList", HTMLElement).replaceChildren(...lines);
}

listeners.refused = (key) => {
  undoable = undoable.filter((step) => step.key !== key);
  redoable = redoable.filter((step) => step.key !== key);
};
byId("history", HTMLElement).onclick = () => {
  historyDialog.showModal();
  paintHistory();
};
painters.push(paintHistory);
