// What `offline.py` adds to the page's data.

import { data } from "../data.js";

/**
 * @typedef {object} Report
 * @property {number} made When the page was made, in milliseconds since 1970.
 * @property {string} clustersKey Where the browser keeps merges and splits.
 * @property {string[]} signatures Each row's checksums; see `images.py`.
 * @property {string} notShown The checksums of the ids outside the sample, in base 64.
 * @property {number[]} suggested Rows to label next.
 * @property {number[][]} neighbours Each row's neighbours, nearest first.
 * @property {string[]} labels The label that each row was given, or "".
 * @property {[string, string][]} elsewhere Ids and labels of images that are not shown.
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

export const report = /** @type {import("../data.js").Data & Report} */ (data);

/** The labels that the report was given, by id. */
export const givenLabels = new Map([
  ...report.ids.flatMap((id, row) =>
    report.labels[row] ? [/** @type {const} */ ([id, report.labels[row]])] : [],
  ),
  ...report.elsewhere,
]);
