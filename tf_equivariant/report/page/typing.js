// Sends a word that is typed over the gallery to the label box, even if it starts with a shortcut.

import { byId, say } from "./dom.js";
import { refresh, view } from "./view.js";
import { backend } from "./work.js";

/** Milliseconds. Letters that are closer together than this are taken as one word. */
const MAX_PAUSE = 1000;
export const nameBox = byId("name", HTMLInputElement);

/** The letters that have just acted as shortcuts, and the state before them. */
let recent = { letters: "", time: 0, view: { ...view }, steps: 0 };

/** Notes a key that is about to act as a shortcut. @param {KeyboardEvent} event */
export function noteShortcut(event) {
  if (!continuesWord(event)) {
    recent = { letters: "", time: 0, view: { ...view }, steps: backend.steps().past };
  }
  recent.letters = isLetter(event) ? recent.letters + event.key : "";
  recent.time = event.timeStamp;
}

/**
 * Starts a label at a letter that is not a shortcut, and undoes what the word's first letters did.
 * @param {KeyboardEvent} event
 */
export function startWord(event) {
  if (!isLetter(event) && !continuesWord(event)) return;
  if (continuesWord(event)) {
    while (backend.steps().past > recent.steps) backend.undo();
    Object.assign(view, recent.view);
    nameBox.value = recent.letters;
    say("");
    refresh();
  }
  recent.letters = "";
  // The browser then types the letter itself.
  nameBox.focus();
}

/** @param {KeyboardEvent} event */
const isLetter = ({ key, ctrlKey, metaKey, altKey }) =>
  /^\p{L}$/u.test(key) && !(ctrlKey || metaKey || altKey);

/** Whether a key follows a capital as in S-phase or H2B. @param {KeyboardEvent} event */
export const continuesName = ({ key, timeStamp }) =>
  /^\p{Lu}+[-+/. \d]$/u.test(recent.letters + key) && timeStamp - recent.time < MAX_PAUSE;

/** @param {KeyboardEvent} event */
const continuesWord = (event) =>
  (isLetter(event) || continuesName(event)) &&
  recent.letters !== "" &&
  event.timeStamp - recent.time < MAX_PAUSE;

document.addEventListener("pointerdown", () => {
  recent.letters = "";
});
