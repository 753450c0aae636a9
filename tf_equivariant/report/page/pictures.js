// Thumbnails, cut from the sprite sheets that the page holds.

import { data } from "./data.js";
import { make, penOf } from "./dom.js";
import { view } from "./view.js";

const { side, across } = data.sheets;
/** Images in a cluster's average. More would take longer to draw. */
const MAX_AVERAGED = 144;
/** @type {{plain: ImageBitmap[], upright: ImageBitmap[]}} */
const bitmaps = { plain: [], upright: [] };

export const hasUpright = data.sheets.upright.length > 0;

export async function loadPictures() {
  /** @param {string} text A JPEG file, in base 64. */
  const decode = (text) => {
    const letters = atob(text);
    const bytes = new Uint8Array(letters.length).map((_, at) => letters.charCodeAt(at));
    return createImageBitmap(new Blob([bytes], { type: "image/jpeg" }));
  };
  bitmaps.plain = await Promise.all(data.sheets.plain.map(decode));
  bitmaps.upright = await Promise.all(data.sheets.upright.map(decode));
}

/**
 * @param {CanvasRenderingContext2D} pen @param {number} row
 * @param {number} x @param {number} y @param {number} size
 */
export function drawPicture(pen, row, x, y, size, upright = view.upright) {
  const sheet = bitmaps[upright ? "upright" : "plain"][Math.floor(row / across ** 2)];
  const [left, top] = [row % across, Math.floor(row / across) % across];
  if (sheet) pen.drawImage(sheet, left * side, top * side, side, side, x, y, size, size);
}

/** @param {number} row */
export function pictureOf(row) {
  const canvas = make("canvas", { width: side, height: side });
  drawPicture(penOf(canvas), row, 0, 0, side);
  return canvas;
}

/**
 * Returns the average of these rows' upright pictures, or of an even sample of them.
 * @param {number[]} rows
 */
export function averageOf(rows) {
  const count = Math.min(rows.length, MAX_AVERAGED);
  const column = penOf(make("canvas", { width: side, height: side * count }));
  for (let at = 0; at < count; at++) {
    drawPicture(column, rows[Math.floor((at * rows.length) / count)], 0, at * side, side, true);
  }
  const pixels = column.getImageData(0, 0, side, side * count).data;
  const sums = new Float32Array(4 * side * side);
  for (let at = 0; at < pixels.length; at++) sums[at % sums.length] += pixels[at] / count;
  const canvas = make("canvas", { width: side, height: side, title: "Upright average" });
  penOf(canvas).putImageData(new ImageData(Uint8ClampedArray.from(sums), side), 0, 0);
  return canvas;
}
