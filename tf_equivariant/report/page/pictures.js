// Thumbnails, from the server or cut from the sprite sheets that the page holds.

import { bytesOf, data } from "./data.js";
import { make, penOf } from "./dom.js";
import { view } from "./view.js";
import { backend } from "./work.js";

const { side, across } = data.sheets;
/** Images in a cluster's average. More would take longer to draw. */
const MAX_AVERAGED = 144;
const AVERAGE_SIDE = 64; // pixels
/** Served thumbnails that are kept for the map. */
const MAX_FETCHED = 2000;
/** @type {{plain: ImageBitmap[], upright: ImageBitmap[]}} */
const bitmaps = { plain: [], upright: [] };
/** By address. @type {Map<string, HTMLImageElement>} */
const fetched = new Map();

export const hasUpright = data.sheets.upright.length > 0;
export const hasPictures = () => data.sheets.plain.length > 0 || Boolean(backend.thumbnail);

export async function loadPictures() {
  /** @param {string} text A JPEG file, in base 64. */
  const decode = (text) => createImageBitmap(new Blob([bytesOf(text)], { type: "image/jpeg" }));
  bitmaps.plain = await Promise.all(data.sheets.plain.map(decode));
  bitmaps.upright = await Promise.all(data.sheets.upright.map(decode));
}

/** @param {number} row */
const addressOf = (row) => (view.upright ? undefined : backend.thumbnail?.(row));

/** Returns a text that starts with the row, and changes whenever its picture does. */
export const pictureKey = (/** @type {number} */ row) => `${row} ${addressOf(row) ?? view.upright}`;

/**
 * Draws a thumbnail; or asks for it, and calls `again` when it has come.
 * @param {CanvasRenderingContext2D} pen @param {number} row
 * @param {number} x @param {number} y @param {number} size @param {() => void} again
 */
export function drawPicture(pen, row, x, y, size, again) {
  const src = addressOf(row);
  if (!src) return drawFromSheet(pen, row, x, y, size, view.upright);
  if (fetched.size > MAX_FETCHED) fetched.clear();
  const picture = fetched.get(src) ?? make("img", { src, onload: again });
  fetched.set(src, picture);
  if (picture.complete && picture.naturalWidth) pen.drawImage(picture, x, y, size, size);
}

/** @param {number} row @returns {HTMLElement} */
export function pictureOf(row) {
  const [src, className] = [addressOf(row), "picture"];
  if (src) return make("img", { loading: "lazy", src, className, alt: "", draggable: false });
  const canvas = make("canvas", { width: side, height: side, className });
  drawFromSheet(penOf(canvas), row, 0, 0, side, view.upright);
  return canvas;
}

/**
 * Returns the average of these rows' upright pictures, or of an even sample of them.
 * @param {number[]} rows
 */
export function averageOf(rows) {
  const [count, size] = [Math.min(rows.length, MAX_AVERAGED), AVERAGE_SIDE];
  const column = penOf(make("canvas", { width: size, height: size * count }));
  for (let at = 0; at < count; at++) {
    drawFromSheet(column, rows[Math.floor((at * rows.length) / count)], 0, at * size, size, true);
  }
  const pixels = column.getImageData(0, 0, size, size * count).data;
  const sums = new Float32Array(4 * size * size);
  for (let at = 0; at < pixels.length; at++) sums[at % sums.length] += pixels[at] / count;
  const canvas = make("canvas", { width: size, height: size, className: "picture" });
  penOf(canvas).putImageData(new ImageData(Uint8ClampedArray.from(sums), size), 0, 0);
  return Object.assign(canvas, { title: "Upright average" });
}

/**
 * @param {CanvasRenderingContext2D} pen @param {number} row
 * @param {number} x @param {number} y @param {number} size @param {boolean} upright
 */
function drawFromSheet(pen, row, x, y, size, upright) {
  const sheet = bitmaps[upright ? "upright" : "plain"][Math.floor(row / across ** 2)];
  const [left, top] = [row % across, Math.floor(row / across) % across];
  if (sheet) pen.drawImage(sheet, left * side, top * side, side, side, x, y, size, size);
}
