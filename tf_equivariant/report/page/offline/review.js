// Tells the user of labels that need a look, and offers the choices. It changes nothing by itself.

import { byId, counted, make, say } from "../dom.js";
import { downloadTable } from "../table.js";
import { painters, relist } from "../view.js";
import { change, editAll, labelOf, notInPage, storedSteps } from "./changes.js";
import { givenLabels, report } from "./data.js";
import { inDataSet } from "./identity.js";
import { unconfirmed } from "./legacy.js";
import { decisions, store, storeText, writeRecord } from "./store.js";

/** @typedef {import("./store.js").Decision} Decision */
/** @typedef {{text: string, lines: string[], choices: Record<string, () => void>}} Topic */

/** Lines listed for a topic. More would make the dialog slow to open. */
const MAX_LISTED = 1000;
const dialog = byId("topics", HTMLDialogElement);

/** @param {string} label */
const quoted = (label) => (label ? `“${label}”` : "no label");
/** @param {Iterable<Decision>} some */
const labelsById = (some) => new Map(Array.from(some, ({ id, label }) => [id, label]));
/** @param {[string, string][]} pairs */
const listed = (pairs) => pairs.map(([id, label]) => `${id}: ${quoted(label)}`);
/** @param {Decision[]} some @param {(decision: Decision) => string} choose */
const relabel = (some, choose) =>
  change({ edits: new Map(some.map((each) => [each.id, { label: choose(each) }])) });

/** @returns {Topic} */
function overruled() {
  const some = [...decisions.values()].filter(({ replaced }) => replaced);
  const accepted = () =>
    new Map(some.map(({ id, label, source, saved }) => [id, { label, source, saved }]));
  return {
    text: `A label file changed or removed ${counted(some.length, "label")} that you had here.`,
    lines: some.map((each) => `${each.id}: ${quoted(each.replaced)} became ${quoted(each.label)}`),
    choices: {
      "Accept the file's": () => change({ edits: accepted() }),
      "Restore mine": () => relabel(some, ({ replaced }) => replaced),
    },
  };
}

/** @returns {Topic} */
function fromEarlierReports() {
  const given = (/** @type {Decision} */ { id }) => givenLabels.get(id) ?? "";
  const some = [...decisions.values()].filter(
    (each) => each.time < report.made && each.label !== given(each) && inDataSet(each.id),
  );
  return {
    text: `This browser restored your work on ${counted(some.length, "image")}, which the report was not given.`,
    lines: some.map((each) => `${each.id}: ${quoted(each.label)}; given ${quoted(given(each))}`),
    choices: { "Discard this work": () => relabel(some, given) },
  };
}

/** @returns {Topic} */
function ofAbsentImages() {
  const pairs = notInPage().filter(([id]) => !inDataSet(id));
  const ids = pairs.map(([id]) => id);
  return {
    text: `This set lacks the images of ${counted(pairs.length, "label")}. Those are kept, and saved with the rest.`,
    lines: listed(pairs),
    choices: { "Discard them": () => change({ edits: editAll(ids, { label: "" }) }) },
  };
}

/** @returns {Topic[]} */
function ofImagesWithSameIds() {
  const records = [...store.others.values()].map((record) => labelsById(record.decisions));
  return [...unconfirmed, labelsById(store.displaced.values()), ...records].map((labels) => {
    const pairs = [...labels].filter(([id, label]) => label && !labelOf(id) && inDataSet(id));
    const edits = new Map(pairs.map(([id, label]) => [id, { label }]));
    return {
      text: `This browser has ${counted(pairs.length, "label")} from a report that may be of other images. They are not in use.`,
      lines: listed(pairs),
      choices: { "These are the same images: use them": () => change({ edits }) },
    };
  });
}

/** @returns {Topic[]} */
function fillingStorage() {
  return [...(store.failed ? store.others : [])].map(([key, record]) => {
    const pairs = [...labelsById(record.decisions)].filter(([, label]) => label);
    const remove = () => {
      if (!confirm(`Delete ${counted(pairs.length, "label")} for good?`)) return;
      storeText(key, null);
      store.others.delete(key);
      writeRecord();
    };
    return {
      text: `Another data set takes up room in this browser, with ${counted(pairs.length, "label")}.`,
      lines: listed(pairs),
      choices: {
        "Save them": () => downloadTable(pairs, "other-labels.csv"),
        "Delete them": remove,
      },
    };
  });
}

const topics = () =>
  [
    overruled(),
    fromEarlierReports(),
    ofAbsentImages(),
    ...ofImagesWithSameIds(),
    ...fillingStorage(),
  ].filter(({ lines }) => lines.length);

function openReview() {
  const sections = topics().map(({ text, lines, choices }) => {
    const buttons = Object.entries(choices).map(([textContent, choose]) => {
      const onclick = () => {
        choose();
        say("");
        relist();
        openReview();
      };
      return make("button", { textContent, onclick });
    });
    const rest = lines.length > MAX_LISTED ? [`and ${lines.length - MAX_LISTED} more`] : [];
    return make(
      "section",
      {},
      make("p", { textContent: text }),
      make("pre", { textContent: [...lines.slice(0, MAX_LISTED), ...rest].join("\n") }),
      make("div", { className: "buttons" }, ...buttons),
    );
  });
  byId("sections", HTMLElement).replaceChildren(...sections);
  if (sections.length) dialog.showModal();
  else dialog.close();
}

/** Says, as the page opens, what it found in the browser. */
export function announceReview() {
  const texts = topics().map(({ text }) => text);
  if (texts.length) say(`${texts.slice(0, 2).join(" ")} Press Review to see which.`);
}

function paintNotices() {
  const { text, lines } = overruled();
  const notice = byId("overruled", HTMLElement);
  notice.hidden = !lines.length;
  notice.textContent = `${text} Press Review to accept that, or to restore yours.`;
  byId("review", HTMLElement).hidden = !topics().length;
  byId("unkept", HTMLElement).hidden = !store.failed;
}

byId("review", HTMLElement).onclick = openReview;
painters.push(paintNotices);
window.onbeforeunload = (event) => {
  const unsaved = [...decisions.values()].some(({ saved }) => !saved);
  if (store.failed && storedSteps().past && unsaved) event.preventDefault();
};
