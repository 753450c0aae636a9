// What `render.py` put in the page. A row is an index into `ids`.

/**
 * @typedef {object} Data
 * @property {number} made When the page was made, in milliseconds since 1970.
 * @property {string} clustersKey Where the browser keeps merges and splits.
 * @property {string[]} ids
 * @property {string[]} signatures Each row's checksums; see `images.py`.
 * @property {string} notShown The checksums of the ids outside the sample, in base 64.
 * @property {number[]} clusters
 * @property {number[]} confidence
 * @property {number[]} order Every row, the most typical of its cluster first.
 * @property {number[]} outliers Rows, the most unusual first.
 * @property {number[]} suggested Rows to label next.
 * @property {number[][]} neighbours Each row's neighbours, nearest first.
 * @property {[number, number][]} places Each row's position on the map, from 0 to 1.
 * @property {string[]} labels The label that each row was given, or "".
 * @property {[string, string][]} elsewhere Ids and labels of images that are not shown.
 * @property {Record<number, string>} names The names that clusters have inherited.
 * @property {number} unused The lowest cluster number that was never given.
 * @property {string[]} reserved Texts that the verbs read as no label.
 * @property {{side: number, across: number, plain: string[], upright: string[]}} sheets
 * @property {Legacy} legacy
 */

/**
 * @typedef {object} Legacy What is known of pages that stored labels by position.
 * @property {string | null} source The data's path.
 * @property {LegacyPage[]} pages The page that was in the output folder, if any.
 * @property {LegacyPage[]} guesses Samples that such a page may have shown.
 * @property {number[]} oldestFirst Rows in the order that their files arrived, if known.
 */

/** @typedef {{key: string, ids: string[], given: [string, string][], sameImages: boolean}} LegacyPage */

/** @type {Data} */
export const data = JSON.parse(document.getElementById("data")?.textContent ?? "");

/** The labels that the report was given, by id. */
export const givenLabels = new Map([
  ...data.ids.flatMap((id, row) =>
    data.labels[row] ? [/** @type {const} */ ([id, data.labels[row]])] : [],
  ),
  ...data.elsewhere,
]);

// biome-ignore format: a table
const COLOURS = [
  "#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#b07aa1", "#17becf", "#d4b000", "#ff7fb0",
  "#9c755f", "#7f5fd6", "#86bc25", "#d1399b", "#499894", "#8ab8e8", "#c2571a", "#8c8c8c",
];

/** @param {number} cluster */
export const colourOf = (cluster) => COLOURS[cluster % COLOURS.length];
