// The grid of images. Only the visible lines are made (virtual scrolling), so it may be any size.

import { colourOf, data } from "./data.js";
import { byId, make } from "./dom.js";
import { pictureOf } from "./pictures.js";
import { painters, refresh, view } from "./view.js";
import { work } from "./work.js";

const MIN_TILE_WIDTH = 92; // pixels
const CAPTION_HEIGHT = 28; // pixels
export const gallery = byId("gallery", HTMLElement);
const tiles = byId("tiles", HTMLElement);
let [anchor, lastCursor, lastKeys] = [-1, -1, ""];

function grid() {
  const columns = Math.max(1, Math.floor(tiles.clientWidth / MIN_TILE_WIDTH));
  const width = Math.floor(tiles.clientWidth / columns);
  return { columns, width, height: width + CAPTION_HEIGHT };
}

/**
 * Moves the cursor by whole tiles and lines.
 * @param {number} right @param {number} down @param {boolean} extend
 */
export function moveCursor(right, down, extend = false) {
  const at = view.rows.indexOf(view.cursor);
  const next = at < 0 ? 0 : at + right + down * grid().columns;
  const row = view.rows[Math.max(0, Math.min(next, view.rows.length - 1))];
  if (row !== undefined) choose(row, extend, false);
}

/** @param {number} row @param {boolean} extend @param {boolean} add */
function choose(row, extend, add) {
  const ends = [view.rows.indexOf(anchor), view.rows.indexOf(row)];
  if (!add) view.selection.clear();
  if (extend && ends[0] >= 0) {
    const between = view.rows.slice(Math.min(...ends), Math.max(...ends) + 1);
    for (const each of between) view.selection.add(each);
  } else {
    if (!view.selection.delete(row)) view.selection.add(row);
    anchor = row;
  }
  view.cursor = row;
  refresh();
}

function paintGallery() {
  const { columns, height } = grid();
  tiles.style.height = `${Math.ceil(view.rows.length / columns) * height}px`;
  if (view.keys.join() !== lastKeys) gallery.scrollTop = 0;
  const line = Math.floor(view.rows.indexOf(view.cursor) / columns);
  if (view.cursor !== lastCursor && line >= 0) {
    const lowest = (line + 1) * height - gallery.clientHeight;
    gallery.scrollTop = Math.min(Math.max(gallery.scrollTop, lowest), line * height);
  }
  [lastCursor, lastKeys] = [view.cursor, view.keys.join()];
  gallery.setAttribute("aria-activedescendant", line < 0 ? "" : `tile-${view.cursor}`);
  paintTiles();
}

function paintTiles() {
  const { columns, width, height } = grid();
  const first = Math.floor(gallery.scrollTop / height) * columns;
  const count = (Math.ceil(gallery.clientHeight / height) + 1) * columns;
  const made = view.rows.slice(first, first + count).map((row, offset) => {
    const [at, label] = [first + offset, work.labels[row]];
    const text = label || data.ids[row].split("/").pop();
    const caption = make("bdi", { textContent: text, className: label ? "label" : "" });
    const tile = make("div", { id: `tile-${row}`, className: "tile" }, pictureOf(row), caption);
    Object.assign(tile, { role: "option", title: data.ids[row] });
    tile.ariaSelected = String(view.selection.has(row));
    tile.style.cssText = `width: ${width}px; --colour: ${colourOf(work.clusters[row])};
      translate: ${(at % columns) * width}px ${Math.floor(at / columns) * height}px`;
    tile.onclick = (event) => choose(row, event.shiftKey, event.ctrlKey || event.metaKey);
    return tile;
  });
  tiles.replaceChildren(...made);
}

painters.push(paintGallery);
gallery.onscroll = paintTiles;
new ResizeObserver(paintGallery).observe(gallery);
