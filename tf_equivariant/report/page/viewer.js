// The selected image at full size, in place of the gallery. Labels and the arrows work as before.

import { byId, percent, write } from "./dom.js";
import { watchGestures } from "./gestures.js";
import { painters, reveal, select, view } from "./view.js";
import { backend } from "./work.js";

/** The most screen pixels to one of the image's. */
const MAX_SCALE = 64;
/** A small image is at first enlarged no more than this. */
const MAX_FITTED_SCALE = 6;
const stage = byId("stage", HTMLElement);
/** The zoom, where 1 fits the stage, and the offset of the picture's centre in pixels. */
const lens = { zoom: 1, right: 0, down: 0 };
let rowOnStage = -1;
/** Whether the next image is another region of the frame on show. */
let keepsLens = false;

export function toggleViewer() {
  view.enlarged = !view.enlarged;
  const row = view.cursor < 0 ? view.rows[0] : view.cursor;
  select(row === undefined ? [] : [row]);
}

/** Shows another picture of the same image, at the same zoom. @param {HTMLElement} picture */
export function putOnStage(picture) {
  stage.replaceChildren(picture);
  picture.addEventListener("load", placePicture);
  placePicture();
}

/** Zooms about a point, given in pixels from the stage's middle. @param {number} factor */
export function zoomViewer(factor, right = 0, down = 0) {
  const zoom = Math.min(Math.max(lens.zoom * factor, 1 / MAX_FITTED_SCALE), MAX_SCALE / fitting());
  lens.right = right + ((lens.right - right) * zoom) / lens.zoom;
  lens.down = down + ((lens.down - down) * zoom) / lens.zoom;
  lens.zoom = zoom;
  placePicture();
}

export function fitViewer() {
  Object.assign(lens, { zoom: 1, right: 0, down: 0 });
  placePicture();
}

/** Returns the scale at which the picture fits the stage. */
function fitting() {
  const { offsetWidth, offsetHeight } = /** @type {HTMLElement} */ (stage.firstChild);
  const scales = [stage.clientWidth / offsetWidth, stage.clientHeight / offsetHeight];
  return Math.min(...scales, MAX_FITTED_SCALE) || 1;
}

function placePicture() {
  const picture = stage.firstChild;
  if (!(picture instanceof HTMLElement)) return;
  const scale = fitting() * lens.zoom;
  picture.style.translate = `calc(${lens.right}px - 50%) calc(${lens.down}px - 50%)`;
  picture.style.scale = String(scale);
  picture.style.setProperty("--scale", String(scale));
  picture.style.imageRendering = scale > MAX_FITTED_SCALE ? "pixelated" : "auto";
  write(byId("scale", HTMLElement), percent(scale));
}

function paintViewer() {
  byId("viewer", HTMLElement).hidden = !view.enlarged;
  const row = view.enlarged ? view.cursor : -1;
  if (row === rowOnStage) return;
  rowOnStage = row;
  if (row >= 0) putOnStage(backend.original(row));
  if (!keepsLens) fitViewer();
}

watchGestures(stage, {
  pan(right, down) {
    lens.right += right;
    lens.down += down;
    placePicture();
  },
  tap([x, y]) {
    const { left, top } = stage.getBoundingClientRect();
    const region = document.elementFromPoint(left + x, top + y)?.getAttribute("data-row");
    if (!region) return;
    keepsLens = true;
    reveal(Number(region));
    keepsLens = false;
  },
  zoom: (factor, [x, y]) =>
    zoomViewer(factor, x - stage.clientWidth / 2, y - stage.clientHeight / 2),
});
painters.push(paintViewer);
new ResizeObserver(placePicture).observe(stage);
