// Joins the buttons and keys to what they do, and starts the page.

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
import { refresh, show, showFound, view } from "./view.js";
import { redo, restore, undo } from "./work.js";

const nameBox = byId("name", HTMLInputElement);
const fileBox = byId("file", HTMLInputElement);

/** @param {() => void} step */
const travelling = (step) => () => {
  step();
  say("");
  refresh();
};

function showNeighbours() {
  const row = view.cursor;
  if (row >= 0) showFound("Neighbours", [row, ...data.neighbours[row]], [row]);
}

/** By the id of their button. @type {Record<string, () => void>} */
const COMMANDS = {
  undo: travelling(undo),
  redo: travelling(redo),
  load: () => fileBox.click(),
  save: saveLabels,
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
  if (event.target === nameBox && key === "escape") return gallery.focus();
  const typing = event.target === nameBox && key !== "ctrl s";
  const pressing = event.target instanceof HTMLButtonElement && key === "enter";
  const browsing = event.altKey && key.startsWith("arrow");
  if (typing || pressing || browsing || byId("guide", HTMLDialogElement).open) return;
  if (!KEYS[key]) return;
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

window.onstorage = ({ key }) => {
  if (!Object.values(data.keys).includes(key ?? "")) return;
  restore();
  refresh();
};

await loadPictures();
restore();
refresh();
document.body.ariaBusy = "false";
