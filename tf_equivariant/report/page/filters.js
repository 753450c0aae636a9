// The search by name, the filter on a column, and the order of the gallery.

import { data, remembered } from "./data.js";
import { byId, make } from "./dom.js";
import { relist, show, sieve, view } from "./view.js";
import { isInBulk, work } from "./work.js";

/** @typedef {import("./data.js").Column} Column */

/** The most values that are offered to choose from. Any other can still be typed. */
const MOST_OFFERED = 1000;
export const searchBox = byId("search", HTMLInputElement);
const [columnMenu, orderMenu] = ["column", "sort"].map((id) => byId(id, HTMLSelectElement));
const [valueBox, fromBox, toBox] = ["value", "from", "to"].map((id) => byId(id, HTMLInputElement));

/** @param {string} text */
const folded = (text) => text.normalize("NFKC").toLowerCase();
const foldedIds = remembered(
  () => [],
  () => data.ids.map(folded),
);

/** Each row's place when the names are sorted as a file manager sorts them. */
const nameRanks = remembered(
  () => [],
  () => {
    const { compare } = new Intl.Collator("en", { numeric: true });
    const sorted = [...data.ids.keys()].sort((a, b) => compare(data.ids[a], data.ids[b]));
    const ranks = new Int32Array(sorted.length);
    for (const [rank, row] of sorted.entries()) ranks[row] = rank;
    return ranks;
  },
);

/** By the menu's text, a number to sort each row by. @type {[string, (row: number) => number][]} */
const ORDERS = [
  ["By name", (row) => nameRanks()[row]],
  ["Most novel first", (row) => -data.novelty[row]],
];
for (const { name, codes, values } of data.columns) {
  ORDERS.push([`${name}, rising`, (row) => (codes[row] < 0 ? values.length : codes[row])]);
  ORDERS.push([`${name}, falling`, (row) => -codes[row]]);
}

/** The filters that need no value. @type {[string, (row: number) => boolean][]} */
const PLAIN_FILTERS = [
  ["Labelled one by one", (row) => ["single", "checked"].includes(work.sources[row])],
  ["Labelled in bulk", isInBulk],
  ["Outliers", (row) => data.novelty[row] > 1],
];

/** @returns {Column | undefined} */
const chosenColumn = () => data.columns[columnMenu.selectedIndex - 1 - PLAIN_FILTERS.length];

/** Returns whether each of a column's values passes the filter. @param {Column} column */
function passingValues({ kind, values }) {
  if (kind === "text") {
    const wanted = folded(valueBox.value.trim());
    const texts = values.map(folded);
    // A whole value means that one alone, so that the well A1 does not bring A10 too.
    const isWhole = texts.includes(wanted);
    return texts.map((text) => (isWhole ? text === wanted : text.includes(wanted)));
  }
  const [from, to] = [fromBox.value, toBox.value];
  // A day includes all of its times.
  if (kind === "date") return values.map((x) => x >= from && x.slice(0, to.length) <= to);
  const numbers = values.map((text) => Number(text.replace(",", ".")));
  return numbers.map((x) => (!from || x >= Number(from)) && (!to || x <= Number(to)));
}

sieve.apply = (rows) => {
  let kept = rows;
  const [wanted, column] = [folded(searchBox.value.trim()), chosenColumn()];
  if (wanted) kept = kept.filter((row) => foldedIds()[row].includes(wanted));
  const plain = PLAIN_FILTERS[columnMenu.selectedIndex - 1];
  if (plain) kept = kept.filter(plain[1]);
  if (column) {
    const passes = passingValues(column);
    kept = kept.filter((row) => passes[column.codes[row]]);
  }
  const key = ORDERS[orderMenu.selectedIndex - 1]?.[1];
  return key ? kept.slice().sort((a, b) => key(a) - key(b)) : kept;
};

sieve.clear = () => {
  searchBox.value = "";
  columnMenu.selectedIndex = 0;
  showValueBoxes();
};

function showValueBoxes() {
  const column = chosenColumn();
  for (const box of [valueBox, fromBox, toBox]) {
    box.value = "";
    box.hidden = !column || (column.kind === "text") !== (box === valueBox);
    box.type = box.hidden || !column ? "text" : column.kind;
  }
  const offered = column?.kind === "text" ? column.values.slice(0, MOST_OFFERED) : [];
  byId("values", HTMLElement).replaceChildren(...offered.map((value) => make("option", { value })));
  fromBox.placeholder = `from ${column?.values[0]}`;
  toBox.placeholder = `to ${column?.values.at(-1)}`;
}

function startAgain() {
  Object.assign(view, { page: 0, rows: [] });
  relist();
}

/** @param {string[]} texts */
const optionsOf = (texts) => texts.map((textContent) => make("option", { textContent }));
orderMenu.append(...optionsOf(ORDERS.map(([text]) => text)));
columnMenu.append(...optionsOf(PLAIN_FILTERS.map(([text]) => text)));
columnMenu.append(...optionsOf(data.columns.map(({ name }) => name)));

let wasSearching = false;
searchBox.oninput = () => {
  // A new search covers the whole set. A group that is opened afterwards narrows it.
  if (wasSearching) startAgain();
  else show(["all"]);
  wasSearching = searchBox.value !== "";
};
searchBox.onfocus = () => {
  wasSearching = searchBox.value !== "";
};
columnMenu.onchange = () => {
  showValueBoxes();
  startAgain();
};
for (const control of [valueBox, fromBox, toBox, orderMenu]) control.oninput = startAgain;
