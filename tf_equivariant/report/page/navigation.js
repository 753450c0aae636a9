// The lists of queues, clusters and labels.

import { colourOfCluster } from "./colours.js";
import { data } from "./data.js";
import { byId, figure, keyedChildren, make, percent, write } from "./dom.js";
import { gallery } from "./gallery.js";
import {
  clusterGroups,
  clusterRows,
  isUnmoved,
  labelGroups,
  predictedGroup,
  queueGroups,
} from "./groups.js";
import { averageOf, hasUpright, pictureKey, pictureOf } from "./pictures.js";
import { painters, select, show, view } from "./view.js";
import { backend, work } from "./work.js";

/** @typedef {import("./groups.js").Group} Group */

let lastOpened = "";

/** Returns what makes a cluster look like one batch, if anything does. @param {number} cluster */
export const batchOf = (cluster) =>
  isUnmoved(cluster) ? data.batches.find((batch) => batch.cluster === cluster) : undefined;

/** @param {string} key @param {Node[]} start */
function groupButton(key, ...start) {
  const button = make("button", {}, ...start, make("bdi"), make("small"));
  button.dataset.key = key;
  button.onclick = ({ ctrlKey, metaKey, shiftKey }) => {
    const isAdding = ctrlKey || metaKey || shiftKey || byId("several", HTMLInputElement).checked;
    const isCluster = (/** @type {string} */ each) => each.startsWith("cluster ");
    const kept = isAdding && isCluster(key) ? view.keys.filter(isCluster) : [];
    const others = kept.filter((each) => each !== key);
    // An empty list makes the suggestions start afresh.
    view.rows = [];
    show(kept.includes(key) && others.length ? others : [...others, key]);
    // These are unlike each other, so they are labelled one at a time.
    if (key === "suggested" || key === "mistakes") select(view.rows.slice(0, 1));
    gallery.focus({ preventScroll: true });
  };
  return button;
}

/** @param {Element} button @param {Group} group */
function paintButton(button, { key, title, size }, text = title, count = figure(size)) {
  write(/** @type {Node} */ (button.querySelector("bdi")), text);
  write(/** @type {Node} */ (button.querySelector("small")), count);
  button.ariaPressed = String(view.keys.includes(key));
  button.setAttribute("title", title);
}

const showQueues = keyedChildren(byId("queues", HTMLElement), groupButton);

// A key holds the cluster's number, and then whatever its picture depends on.
const showClusters = keyedChildren(byId("clusters", HTMLElement), (key) => {
  const cluster = Number.parseInt(key, 10);
  const rows = clusterRows().get(cluster) ?? [];
  const picture = hasUpright ? averageOf(rows) : pictureOf(rows[0]);
  const button = groupButton(
    `cluster ${cluster}`,
    make("b", { textContent: `${cluster}` }),
    picture,
  );
  button.style.setProperty("--colour", colourOfCluster(cluster));
  return button;
});

const showLabels = keyedChildren(byId("labels", HTMLElement), (name) => {
  const predicted = backend.isFitting ? [groupButton(`predicted ${name}`)] : [];
  return make("div", {}, groupButton(`label ${name}`, make("kbd")), ...predicted);
});

const showKnown = keyedChildren(byId("known", HTMLElement), (value) => make("option", { value }));

function paintClusters() {
  const groups = clusterGroups();
  const keys = groups.map(
    ({ cluster, rows }) => `${cluster} ${hasUpright ? rows().length : pictureKey(rows()[0])}`,
  );
  for (const [at, button] of showClusters(keys).entries()) {
    const { cluster = 0, labelled = 0, rows } = groups[at];
    paintButton(button, groups[at]);
    button.style.setProperty("--done", String(labelled / rows().length));
    const batch = batchOf(cluster);
    const title = /** @type {HTMLElement} */ (button.querySelector("bdi"));
    title.dataset.note = batch ? `⚠ ${batch.column} ${batch.value}` : "";
  }
}

function paintLabels() {
  const groups = labelGroups();
  const names = groups.map(({ title }) => title);
  for (const [at, line] of showLabels(names).entries()) {
    const [name, [labelled, predicted]] = [names[at], line.children];
    paintButton(labelled, groups[at]);
    write(labelled.children[0], String(work.numberKeys.indexOf(name) + 1 || ""));
    if (!predicted) continue;
    const group = predictedGroup(name);
    paintButton(predicted, group, "", `+${figure(group.size)}`);
    const recall = work.fit?.recall[work.fit.classes.indexOf(name)] ?? null;
    const title = /** @type {HTMLElement} */ (labelled.querySelector("bdi"));
    title.dataset.note = recall === null ? "" : `recall ${percent(recall)}`;
  }
  showKnown(names);
}

function paintNavigation() {
  const queues = queueGroups();
  for (const [at, button] of showQueues(queues.map(({ key }) => key)).entries()) {
    paintButton(button, queues[at]);
  }
  paintClusters();
  paintLabels();
  if (lastOpened && lastOpened !== view.keys.join()) {
    document.querySelector("nav [aria-pressed=true]")?.scrollIntoView({ block: "nearest" });
  }
  lastOpened = view.keys.join();
}

painters.push(paintNavigation);
