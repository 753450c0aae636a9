// Binds the buttons and keys to their actions, and starts the page.

import {
  applyKey,
  applyLabel,
  loadLabels,
  merge,
  removeLabels,
  saveLabels,
  split,
  stepCluster,
} from "./actions.js";
import { data } from "./data.js";
import { byId, say } from "./dom.js";
import { gallery, moveCursor } from "./gallery.js";
import { zoomMap } from "./map.js";
import { hasUpright, loadPictures } from "./pictures.js";
import { announceReview, openReview } from "./review.js";
import { nameBox, noteShortcut, startWord } from "./typing.js";
import { refresh, show, showFound, view } from "./view.js";
import { redo, restore, syncWithOtherTabs, undo } from "./work.js";

const fileBox = byId("file", HTMLInputElement);

/** @param {typeof undo} step */
const historyCommand = (step) => () => {
  const place = step();
  say("");
  // Undoing selects the same images again, so that a corrected label goes to them.
  if (place && step === undo) show(place.keys, place.selected);
  else refresh();
};

function showNeighbours() {
  const row = view.cursor;
  if (row >= 0) showFound("Neighbours", [row, ...data.neighbours[row]], [row]);
}

/** By the id of their button. @type {Record<string, () => void>} */
const COMMANDS = {
  undo: historyCommand(undo),
  redo: historyCommand(redo),
  load: () => fileBox.click(),
  save: saveLabels,
  review: openReview,
  merge,
  split,
  unlabel: removeLabels,
  near: showNeighbours,
  closer: () => zoomMap(2),
  farther: () => zoomMap(0.5),
  help: () => byId("guide", HTMLDialogElement).showModal(),
};

/** @type {Record<string, (event: KeyboardEvent) => void>} */
const KEYS = {
  arrowleft: (event) => moveCursor(-1, 0, event.shiftKey),
  arrowright: (event) => moveCursor(1, 0, event.shiftKey),
  arrowup: (event) => moveCursor(0, -1, event.shiftKey),
  arrowdown: (event) => moveCursor(0, 1, event.shiftKey),
  "[": () => stepCluster(-1),
  "]": () => stepCluster(1),
  escape: () => show(view.keys),
  enter: () => nameBox.focus(),
  delete: removeLabels,
  backspace: removeLabels,
  m: merge,
  s: split,
  n: showNeighbours,
  u: () => hasUpright && byId("upright", HTMLElement).click(),
  h: () => byId("hideLabelled", HTMLElement).click(),
  "+": COMMANDS.closer,
  "-": COMMANDS.farther,
  "?": COMMANDS.help,
  "ctrl a": () => show(view.keys, view.rows),
  "ctrl s": saveLabels,
  "ctrl y": COMMANDS.redo,
  "ctrl z": (event) => COMMANDS[event.shiftKey ? "redo" : "undo"](),
  ...Object.fromEntries([..."123456789"].map((digit) => [digit, () => applyKey(Number(digit))])),
};

document.onkeydown = (event) => {
  // AltGr, with which many keyboards type brackets, counts as Ctrl and Alt.
  const held = (event.ctrlKey && !event.altKey) || event.metaKey;
  const key = (held ? "ctrl " : "") + event.key.toLowerCase();
  if (event.target === nameBox && key === "escape") {
    nameBox.value = "";
    return gallery.focus();
  }
  const typing = event.target === nameBox && key !== "ctrl s";
  const pressing = event.target instanceof HTMLButtonElement && key === "enter";
  const browsing = event.altKey && key.startsWith("arrow");
  if (typing || pressing || browsing || document.querySelector("dialog[open]")) return;
  if (!KEYS[key]) return startWord(event);
  noteShortcut(event);
  event.preventDefault();
  KEYS[key](event);
};

for (const [id, command] of Object.entries(COMMANDS)) {
  byId(id, HTMLButtonElement).onclick = (event) => {
    // After a click, Enter should go to the name, and not press the button again.
    if (event.detail) gallery.focus({ preventScroll: true });
    command();
  };
}

for (const id of /** @type {const} */ (["upright", "hideLabelled"])) {
  const box = byId(id, HTMLInputElement);
  box.onchange = () => {
    view[id] = box.checked;
    refresh();
  };
}

byId("naming", HTMLFormElement).onsubmit = (event) => {
  event.preventDefault();
  applyLabel(nameBox.value);
  nameBox.value = "";
  gallery.focus({ preventScroll: true });
};

fileBox.onchange = async () => {
  for (const file of fileBox.files ?? []) await loadLabels(file);
  fileBox.value = "";
};

window.onstorage = () => {
  syncWithOtherTabs();
  // While a label is being typed, its images must stay open and selected.
  if (!nameBox.value) refresh();
};

await loadPictures();
await restore();
refresh();
announceReview();
document.body.ariaBusy = "false";
