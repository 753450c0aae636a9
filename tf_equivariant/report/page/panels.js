// The list of groups, the bar above the images, and the chosen image with its neighbours.

import { colourOf, data } from "./data.js";
import { byId, counted, make } from "./dom.js";
import { inDataSet } from "./identity.js";
import { averageOf, hasUpright, pictureOf } from "./pictures.js";
import { store } from "./store.js";
import { painters, reveal, show, view } from "./view.js";
import { canRedo, canUndo, work } from "./work.js";

/** @typedef {import("./view.js").Group} Group */

/** A cache of average images, by their members. @type {Map<string, HTMLCanvasElement>} */
let averages = new Map();
let lastShown = "";

/** Returns the open cluster, if there is just one and nothing in it is selected. */
export function wholeCluster() {
  const [first, ...others] = view.shown;
  return first.cluster === undefined || others.length || view.selection.size ? null : first;
}

/** @param {Group} group @param {Node[]} start */
function entry({ key, title, rows, cluster }, ...start) {
  const labelled = rows.filter((row) => work.labels[row]).length;
  const size = rows.length.toLocaleString("en");
  const name = make("bdi", { textContent: title });
  const button = make("button", { title }, ...start, name, make("small", { textContent: size }));
  button.ariaPressed = String(view.keys.includes(key));
  button.dataset.key = key;
  if (cluster !== undefined) {
    button.style.cssText = `--colour: ${colourOf(cluster)}; --done: ${labelled / rows.length}`;
  }
  button.onclick = (event) => {
    const add = cluster !== undefined && (event.ctrlKey || event.metaKey || event.shiftKey);
    const kept = add ? view.keys.filter((each) => each.startsWith("cluster ")) : [];
    // Suggestions are unlike each other, so they are labelled one at a time.
    const first = key === "suggested" ? rows.filter((row) => !work.labels[row]).slice(0, 1) : [];
    show(kept.includes(key) ? kept.filter((each) => each !== key) : [...kept, key], first);
    byId("gallery", HTMLElement).focus({ preventScroll: true });
  };
  return button;
}

function paintGroups() {
  const older = averages;
  averages = new Map();
  const clusters = view.clusters.map((group) => {
    const number = make("b", { textContent: String(group.cluster) });
    if (!hasUpright) return entry(group, number, pictureOf(group.rows[0]));
    const members = group.rows.join();
    const average = older.get(members) ?? averageOf(group.rows);
    averages.set(members, average);
    return entry(group, number, average);
  });
  const labels = view.labels.map((group) => {
    const digit = store.numberKeys.indexOf(group.title) + 1;
    return entry(group, ...(digit ? [make("kbd", { textContent: String(digit) })] : []));
  });
  byId("clusters", HTMLElement).replaceChildren(...clusters);
  byId("labels", HTMLElement).replaceChildren(...labels);
  byId("queues", HTMLElement).replaceChildren(...view.queues.map((group) => entry(group)));
  const options = view.labels.map(({ title }) => make("option", { value: title }));
  byId("known", HTMLElement).replaceChildren(...options);
  if (lastShown && lastShown !== view.keys.join()) {
    document.querySelector("nav [aria-pressed=true]")?.scrollIntoView({ block: "nearest" });
  }
  lastShown = view.keys.join();
}

function paintBars() {
  const selected = view.selection.size;
  const labelled =
    work.labels.filter(Boolean).length + work.elsewhere.filter(([id]) => inDataSet(id)).length;
  const chosen = selected ? `, ${selected.toLocaleString("en")} selected` : "";
  const several = view.shown.length > 1;
  const [{ cluster, name }] = view.shown;
  const namingAll = several ? "Label all" : "Name all";
  const withoutSelection = cluster !== undefined ? namingAll : name ? "Rename" : "Label";
  const texts = {
    progress: `${labelled.toLocaleString("en")} labelled`,
    title: view.shown.map((group) => group.title).join(" + "),
    size: counted(view.rows.length, "image") + chosen,
    apply: selected ? `Label ${counted(selected, "image")}` : withoutSelection,
    split: selected ? "Split off" : "Split in two",
  };
  for (const [id, text] of Object.entries(texts)) byId(id, HTMLElement).textContent = text;
  const enabled = {
    undo: canUndo(),
    redo: canRedo(),
    save: labelled > 0 || work.elsewhere.length > 0,
    merge: several,
    split: selected > 0 || wholeCluster() !== null,
    unlabel: [...view.selection].some((row) => work.labels[row]),
  };
  for (const [id, on] of Object.entries(enabled)) byId(id, HTMLButtonElement).disabled = !on;
  byId("upright", HTMLInputElement).checked = view.upright;
  byId("hideLabelled", HTMLInputElement).checked = view.hideLabelled;
}

function paintImage() {
  const row = view.cursor;
  byId("image", HTMLElement).hidden = row < 0;
  if (row < 0) return;
  const facts = [
    work.labels[row] || "No label",
    `cluster ${work.clusters[row]}`,
    ...(work.clusters[row] === data.clusters[row] ? [`confidence ${data.confidence[row]}`] : []),
    ...(data.outliers.includes(row) ? ["outlier"] : []),
  ];
  byId("picture", HTMLElement).replaceChildren(pictureOf(row));
  byId("id", HTMLElement).textContent = data.ids[row];
  byId("facts", HTMLElement).textContent = facts.join(" · ");
  const neighbours = data.neighbours[row].map((other) => {
    const title = `${data.ids[other]}\n${work.labels[other]}`.trim();
    const button = make("button", { title, onclick: () => reveal(other) }, pictureOf(other));
    button.style.cssText = `--colour: ${colourOf(work.clusters[other])}`;
    return button;
  });
  byId("neighbours", HTMLElement).replaceChildren(...neighbours);
}

painters.push(paintGroups, paintBars, paintImage);
