// Binds the buttons and keys to their actions.

import {
  applyKey,
  applyLabel,
  merge,
  openNeighbours,
  removeLabels,
  split,
  stepGroup,
} from "./actions.js";
import { byId } from "./dom.js";
import { searchBox } from "./filters.js";
import { gallery, moveCursor, selectAll, selectToCursor, turnPage } from "./gallery.js";
import { resetMap, zoomMap } from "./map.js";
import "./panels.js";
import { hasUpright } from "./pictures.js";
import { continuesName, nameBox, noteShortcut, startWord } from "./typing.js";
import { refresh, relist, select, show, view } from "./view.js";
import { fitViewer, toggleViewer, zoomViewer } from "./viewer.js";
import { backend } from "./work.js";

const fileBox = byId("file", HTMLInputElement);

/** Undoing selects the same images again, so that a corrected label goes to them. */
function undoStep() {
  const place = backend.undo();
  if (place) show(place.keys, place.selected);
  else relist();
}

function redoStep() {
  backend.redo();
  relist();
}

/** Gives the keys back to the page, from whatever control has them. */
function leaveControl() {
  if (document.activeElement instanceof HTMLElement) document.activeElement.blur();
  gallery.focus({ preventScroll: true });
}

/** By the id of their button. @type {Record<string, () => void>} */
const COMMANDS = {
  undo: undoStep,
  redo: redoStep,
  load: () => fileBox.click(),
  save: () => backend.save(),
  help: () => byId("guide", HTMLDialogElement).showModal(),
  update: () => relist(),
  previous: () => turnPage(-1),
  next: () => turnPage(1),
  selectAll,
  selectToCursor,
  selectNone: () => select([]),
  merge,
  split,
  unlabel: removeLabels,
  near: openNeighbours,
  enlarge: toggleViewer,
  shrink: toggleViewer,
  larger: () => zoomViewer(2),
  smaller: () => zoomViewer(0.5),
  fitted: fitViewer,
  closer: () => zoomMap(2),
  farther: () => zoomMap(0.5),
  whole: resetMap,
};

/** @type {Record<string, (event: KeyboardEvent) => void>} */
const KEYS = {
  arrowleft: (event) => moveCursor(-1, 0, event.shiftKey),
  arrowright: (event) => moveCursor(1, 0, event.shiftKey),
  arrowup: (event) => moveCursor(0, -1, event.shiftKey),
  arrowdown: (event) => moveCursor(0, 1, event.shiftKey),
  pageup: COMMANDS.previous,
  pagedown: COMMANDS.next,
  "[": () => stepGroup(-1),
  "]": () => stepGroup(1),
  escape: () => (view.enlarged ? toggleViewer() : select([])),
  enter: () => nameBox.focus(),
  " ": toggleViewer,
  "/": () => searchBox.focus(),
  delete: removeLabels,
  backspace: removeLabels,
  m: merge,
  s: split,
  n: openNeighbours,
  u: () => hasUpright && byId("upright", HTMLElement).click(),
  h: () => byId("hideLabelled", HTMLElement).click(),
  "+": () => COMMANDS[view.enlarged ? "larger" : "closer"](),
  "-": () => COMMANDS[view.enlarged ? "smaller" : "farther"](),
  "?": COMMANDS.help,
  "ctrl a": selectAll,
  "ctrl s": COMMANDS.save,
  "ctrl y": redoStep,
  "ctrl z": (event) => (event.shiftKey ? redoStep() : undoStep()),
  ...Object.fromEntries([..."123456789"].map((digit) => [digit, () => applyKey(Number(digit))])),
};

document.onkeydown = (event) => {
  // AltGr, with which many keyboards type brackets, counts as Ctrl and Alt.
  const held = (event.ctrlKey && !event.altKey) || event.metaKey;
  const key = (held ? "ctrl " : "") + (event.key ?? "").toLowerCase();
  const target = event.target instanceof Element ? event.target : gallery;
  if (document.querySelector("dialog[open], main[inert]") || event.isComposing) return;
  if (target.matches("select, input:not([type=checkbox])") && key !== "ctrl s") {
    if (target === nameBox && key === "escape") nameBox.value = "";
    if (key === "escape" || (key === "enter" && target !== nameBox)) {
      event.preventDefault();
      leaveControl();
      refresh();
    }
    return;
  }
  const isPressing = target.matches(key === " " ? "button, input" : "button");
  const isBrowsing = event.altKey && key.startsWith("arrow");
  if ((isPressing && ["enter", " "].includes(key)) || isBrowsing) return;
  if (!KEYS[key] || continuesName(event)) return startWord(event);
  noteShortcut(event);
  event.preventDefault();
  KEYS[key](event);
};

for (const [id, command] of Object.entries(COMMANDS)) {
  byId(id, HTMLButtonElement).onclick = (event) => {
    // After a click, Enter should go to the name, and not press the button again.
    if (event.detail) leaveControl();
    command();
  };
}

for (const id of /** @type {const} */ (["upright", "hideLabelled"])) {
  const box = byId(id, HTMLInputElement);
  box.onchange = () => {
    view[id] = box.checked;
    if (id === "upright") refresh();
    else relist();
  };
}

byId("naming", HTMLFormElement).onsubmit = (event) => {
  event.preventDefault();
  const typed = nameBox.value;
  nameBox.value = "";
  applyLabel(typed);
  leaveControl();
};

fileBox.onchange = async () => {
  for (const file of fileBox.files ?? []) await backend.load(file);
  fileBox.value = "";
};
