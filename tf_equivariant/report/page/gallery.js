// One page of the open group's images, and how they are selected.

import { colourOfCluster } from "./colours.js";
import { data } from "./data.js";
import { byId, figure, keyedChildren, make, percent, write } from "./dom.js";
import { pictureKey, pictureOf } from "./pictures.js";
import { targetRows } from "./target.js";
import { isOpen, PAGE_SIZE, pageOf, painters, refresh, select, view } from "./view.js";
import { isInBulk, predictionOf, work } from "./work.js";

export const gallery = byId("gallery", HTMLElement);
const severalBox = byId("several", HTMLInputElement);
let [anchor, lastCursor, lastPage] = [-1, -1, ""];

/**
 * Moves the cursor by whole tiles and lines.
 * @param {number} right @param {number} down @param {boolean} extend
 */
export function moveCursor(right, down, extend = false) {
  const style = getComputedStyle(gallery);
  const columns = view.enlarged ? 1 : style.gridTemplateColumns.split(" ").length;
  const at = view.rows.indexOf(view.cursor);
  const next = at < 0 ? view.page * PAGE_SIZE : at + right + down * columns;
  const row = view.rows[Math.max(0, Math.min(next, view.rows.length - 1))];
  if (row !== undefined) choose(row, extend, false);
}

/** Selects this page's images; or if those are selected, every page's. */
export function selectAll() {
  const rows = pageOf().every((row) => view.selection.has(row)) ? view.rows : pageOf();
  select(rows, pageOf().includes(view.cursor) ? view.cursor : pageOf()[0]);
}

/** Selects this page's images down to the cursor. */
export const selectToCursor = () =>
  select(pageOf().slice(0, pageOf().indexOf(view.cursor) + 1), view.cursor);

/** Turns the page, and drops the selection, which would be out of sight. @param {number} step */
export function turnPage(step) {
  const page = view.page + step;
  if (page < 0 || page * PAGE_SIZE >= view.rows.length) return;
  view.page = page;
  select([]);
}

/** @param {number} row @param {boolean} extend @param {boolean} add */
function choose(row, extend, add) {
  const selection = new Set(add ? view.selection : []);
  if (extend) {
    // With nothing selected, a range starts at the top of the page.
    const start = view.selection.has(anchor) ? anchor : ([...view.selection][0] ?? pageOf()[0]);
    const ends = [view.rows.indexOf(start), view.rows.indexOf(row)];
    for (const each of view.rows.slice(Math.min(...ends), Math.max(...ends) + 1)) {
      selection.add(each);
    }
    anchor = start;
  } else {
    if (!selection.delete(row)) selection.add(row);
    anchor = row;
  }
  // The image panel shows the cursor's image, so that must be one that a label would go to.
  const cursor = selection.has(row) ? row : (pageOf().findLast((x) => selection.has(x)) ?? -1);
  select([...selection], cursor);
}

/** @param {number} row */
function captionOf(row) {
  const [label, fit] = [work.labels[row], work.fit];
  if (label && fit && isOpen("mistakes")) return `${label}, or ${fit.classes[fit.predicted[row]]}?`;
  if (!label && fit && isOpen("predicted")) {
    const other = predictionOf(row) === view.shown[0].name ? "" : `${predictionOf(row)}? `;
    return other + percent(fit.confidence[row]);
  }
  return label || data.ids[row].slice(data.ids[row].lastIndexOf("/") + 1);
}

const showTiles = keyedChildren(gallery, (key) => {
  const row = Number.parseInt(key, 10);
  const properties = { id: `tile-${row}`, className: "tile", role: "option", title: data.ids[row] };
  const tile = make("div", properties, pictureOf(row), make("bdi"));
  tile.onclick = ({ shiftKey, ctrlKey, metaKey }) =>
    choose(row, shiftKey, ctrlKey || metaKey || severalBox.checked);
  tile.ondblclick = () => {
    if (severalBox.checked) return;
    view.enlarged = true;
    select([row]);
  };
  return tile;
});

function paintGallery() {
  const [rows, targets] = [pageOf(), new Set(view.selection.size ? [] : targetRows())];
  gallery.hidden = view.enlarged;
  for (const [at, tile] of showTiles(rows.map(pictureKey)).entries()) {
    const [row, caption] = [rows[at], /** @type {HTMLElement} */ (tile.lastChild)];
    write(caption, captionOf(row));
    caption.className = work.labels[row] ? `label${isInBulk(row) ? " bulk" : ""}` : "";
    tile.ariaSelected = String(view.selection.has(row));
    tile.classList.toggle("target", targets.has(row));
    tile.style.setProperty("--colour", colourOfCluster(work.clusters[row]));
  }
  const page = `${view.keys} ${view.page}`;
  if (page !== lastPage || (view.cursor < 0 && isOpen("predicted") && view.awaitsFit)) {
    gallery.scrollTop = 0;
  }
  const current = view.enlarged ? null : document.getElementById(`tile-${view.cursor}`);
  if (view.cursor !== lastCursor) current?.scrollIntoView({ block: "nearest" });
  [lastCursor, lastPage] = [current ? view.cursor : -1, page];
  gallery.setAttribute("aria-activedescendant", current?.id ?? "");

  const first = view.page * PAGE_SIZE;
  byId("pager", HTMLElement).hidden = view.rows.length <= PAGE_SIZE;
  write(byId("range", HTMLElement), `${figure(first + 1)}–${figure(first + rows.length)}`);
  byId("previous", HTMLButtonElement).disabled = !first;
  byId("next", HTMLButtonElement).disabled = first + PAGE_SIZE >= view.rows.length;
}

const tileSize = byId("tileSize", HTMLInputElement);
tileSize.oninput = () => {
  gallery.style.setProperty("--tile", `${tileSize.value}px`);
  refresh();
};
painters.push(paintGallery);
