// What `render.py` put in the page. A row is an index into `ids`.

/**
 * @typedef {object} Column One of the user's own, from `--metadata`.
 * @property {string} name
 * @property {"number" | "date" | "text"} kind
 * @property {string[]} values The distinct ones, in increasing order.
 * @property {number[]} codes Each row's index into `values`, or −1.
 */

/**
 * @typedef {object} Batch A cluster that is nearly all of one value of a column.
 * @property {number} cluster
 * @property {string} column
 * @property {string} value
 * @property {number} share That value's share of the cluster.
 * @property {number} elsewhere Its share of the other images.
 */

/**
 * @typedef {object} Data
 * @property {string[]} ids
 * @property {number[]} clusters
 * @property {number[]} sizes By cluster, its images in the whole set, which a report may sample.
 * @property {number[]} confidence
 * @property {number[]} novelty Above 1, the image is an outlier.
 * @property {number[]} order Every row, the most typical of its cluster first.
 * @property {[number, number][]} places Each row's position on the map, from 0 to 1.
 * @property {Record<number, string>} names The names that clusters have inherited.
 * @property {number} unused The lowest cluster number that was never given.
 * @property {string[]} reserved Texts that the verbs read as no label.
 * @property {Column[]} columns
 * @property {Batch[]} batches
 * @property {{side: number, across: number, plain: string[], upright: string[]}} sheets
 */

/** @type {Data} */
export const data = JSON.parse(document.getElementById("data")?.textContent ?? "");

export const isSample = data.sizes.reduce((sum, size) => sum + size) > data.ids.length;

/** @param {string} text In base 64. */
export function bytesOf(text) {
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = letters.charCodeAt(at);
  return bytes;
}

/**
 * Returns a function that computes its result again only when one of its inputs is another object.
 * @template T
 * @param {() => unknown[]} inputs @param {() => T} compute
 */
export function remembered(inputs, compute) {
  /** @type {{from: unknown[], result: T} | undefined} */
  let last;
  return () => {
    const from = inputs();
    if (!last?.from.every((each, at) => each === from[at])) last = { from, result: compute() };
    return last.result;
  };
}
