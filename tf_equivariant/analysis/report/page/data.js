// What `render.py` put in the page. A row is an index into `ids`.

/**
 * @typedef {object} Data
 * @property {{labels: string, clusters: string}} keys Where the browser keeps the work.
 * @property {string[]} ids
 * @property {number[]} clusters
 * @property {number[]} confidence
 * @property {number[]} order Every row, the most typical of its cluster first.
 * @property {number[]} outliers Rows, the most unusual first.
 * @property {number[]} suggested Rows to label next.
 * @property {number[][]} neighbours Each row's, nearest first.
 * @property {[number, number][]} places On the map, from 0 to 1.
 * @property {string[]} labels Each row's, or "".
 * @property {[string, string][]} elsewhere Ids and labels of images that are not shown.
 * @property {Record<number, string>} names Those that clusters have inherited.
 * @property {number} unused The lowest cluster number that was never given.
 * @property {string[]} reserved What the verbs read as no label.
 * @property {{side: number, across: number, plain: string[], upright: string[]}} sheets
 */

/** @type {Data} */
export const data = JSON.parse(document.getElementById("data")?.textContent ?? "");

// biome-ignore format: a table
const COLOURS = [
  "#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#b07aa1", "#17becf", "#d4b000", "#ff7fb0",
  "#9c755f", "#7f5fd6", "#86bc25", "#d1399b", "#499894", "#8ab8e8", "#c2571a", "#8c8c8c",
];

/** @param {number} cluster */
export const colourOf = (cluster) => COLOURS[cluster % COLOURS.length];
