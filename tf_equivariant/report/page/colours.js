// The colours of clusters, and what the map is coloured by.

import { data, remembered } from "./data.js";
import { byId, figure, make } from "./dom.js";
import { labelGroups } from "./groups.js";
import { painters, refresh } from "./view.js";
import { backend, predictionOf, work } from "./work.js";

/**
 * @typedef {object} Colouring
 * @property {(row: number) => number} of A row's colour, as 0xRRGGBB.
 * @property {[string, number][]} legend Some texts, and their colours.
 */

// biome-ignore format: a table
const PALETTE = [
  0x4e79a7, 0xf28e2b, 0x59a14f, 0xe15759, 0xb07aa1, 0x17becf, 0xd4b000, 0xff7fb0,
  0x9c755f, 0x7f5fd6, 0x86bc25, 0xd1399b, 0x499894, 0x8ab8e8, 0xc2571a, 0x00897b,
];
/** From low to high. Each is distinct from both the light and the dark background. */
const RAMP = [0x3b6fd4, 0x2aa5a0, 0x8fbf3a, 0xf0a020, 0xe03a3a];
const NO_VALUE = 0x999999;
const colourMenu = byId("colour", HTMLSelectElement);

/** @param {number} colour */
export const css = (colour) => `#${colour.toString(16).padStart(6, "0")}`;
/** @param {number} index */
const ofIndex = (index) => (index < 0 ? NO_VALUE : PALETTE[index % PALETTE.length]);
/** @param {number} cluster */
export const colourOfCluster = (cluster) => css(ofIndex(cluster));

/** @param {number} share From 0 to 1. */
function onRamp(share) {
  const place = Math.min(Math.max(share, 0), 0.999) * (RAMP.length - 1);
  const [low, high, part] = [RAMP[Math.floor(place)], RAMP[Math.floor(place) + 1], place % 1];
  const mixed = (/** @type {number} */ shift) =>
    Math.round(((low >> shift) & 255) * (1 - part) + ((high >> shift) & 255) * part) << shift;
  return mixed(16) | mixed(8) | mixed(0);
}

/** @param {(row: number) => string} labelOf @returns {Colouring} */
function byClass(labelOf) {
  const indices = new Map(labelGroups().map(({ title }, at) => [title, at]));
  return {
    of: (row) => ofIndex(indices.get(labelOf(row)) ?? -1),
    legend: [...indices].map(([name, at]) => [name, ofIndex(at)]),
  };
}

/** @param {import("./data.js").Column} column @returns {Colouring} */
function byColumn({ kind, values, codes }) {
  if (kind === "text") {
    return { of: (row) => ofIndex(codes[row]), legend: values.map((x, at) => [x, ofIndex(at)]) };
  }
  // By rank, so that one extreme value does not leave all the others in one colour.
  const last = Math.max(values.length - 1, 1);
  const marks = new Set(RAMP.map((_, at) => Math.round((at / 4) * (values.length - 1))));
  return {
    of: (row) => (codes[row] < 0 ? NO_VALUE : onRamp(codes[row] / last)),
    legend: values.length ? [...marks].map((at) => [values[at], onRamp(at / last)]) : [],
  };
}

/** @returns {Colouring} */
function byNovelty() {
  const sorted = Float32Array.from(data.novelty).sort();
  const low = Math.min(sorted[sorted.length >> 3], 0.9);
  return {
    of: (row) => onRamp((data.novelty[row] - low) / (1 - low)),
    legend: [
      ["typical", onRamp(0)],
      ["unusual", onRamp(0.6)],
      ["outlier", onRamp(1)],
    ],
  };
}

/** @type {() => [string, () => Colouring][]} */
const colourings = () => [
  ["Cluster", () => ({ of: (row) => ofIndex(work.clusters[row]), legend: [] })],
  ["Label", () => byClass((row) => work.labels[row])],
  ["Prediction", () => byClass((row) => work.labels[row] || predictionOf(row))],
  ["Novelty", byNovelty],
  ...data.columns.map(
    (column) => /** @type {[string, () => Colouring]} */ ([column.name, () => byColumn(column)]),
  ),
];

export const isColouredByCluster = () => colourMenu.selectedIndex === 0;

export const colouring = remembered(
  () => {
    const chosen = colourMenu.selectedIndex;
    return [
      chosen,
      work.clusters,
      [1, 2].includes(chosen) && work.labels,
      chosen === 2 && work.fit,
    ];
  },
  () => colourings()[colourMenu.selectedIndex][1](),
);

function paintLegend() {
  const { legend } = colouring();
  const entries = legend.slice(0, PALETTE.length).map(([text, colour]) => {
    const entry = make("bdi", { textContent: text, title: text });
    entry.style.setProperty("--colour", css(colour));
    return entry;
  });
  const rest = legend.length - entries.length;
  const more = rest ? [make("span", { textContent: `and ${figure(rest)} more` })] : [];
  byId("legend", HTMLElement).replaceChildren(...entries, ...more);
  colourMenu.options[2].hidden = !backend.isFitting;
}

colourMenu.append(...colourings().map(([textContent]) => make("option", { textContent })));
colourMenu.onchange = refresh;
painters.push(paintLegend);
