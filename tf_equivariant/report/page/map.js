// The map: dots when zoomed out, thumbnails when zoomed in, and lasso selection.

import { colourOf, data } from "./data.js";
import { byId, make, penOf } from "./dom.js";
import { drawPicture } from "./pictures.js";
import { painters, reveal, showFound, view } from "./view.js";
import { work } from "./work.js";

/** @typedef {[number, number]} Point */

/** Pixels between the centres of neighbouring thumbnails. */
const THUMBNAIL = 44;
/** Pixels across a picture and its coloured frame. */
const FRAMED = THUMBNAIL - 4;
const MARGIN = 24; // pixels
/** From this zoom on, the map shows thumbnails. */
const THUMBNAIL_ZOOM = 2;
const map = byId("map", HTMLCanvasElement);
const lassoMode = byId("lasso", HTMLInputElement);
const camera = { zoom: 1, x: 0.5, y: 0.5 };
/** @type {{path: Point[], lasso: boolean} | null} */
let drag = null;
/** The rows that are drawn as pictures, the uppermost last. @type {number[]} */
let pictured = [];
let frame = 0;

/** Returns the length of the map's side, in pixels. */
const span = () => camera.zoom * (Math.min(map.clientWidth, map.clientHeight) - 2 * MARGIN);

/** @returns {Point[]} Each row's place on the canvas. */
function onCanvas() {
  const [size, x0, y0] = [span(), map.clientWidth / 2, map.clientHeight / 2];
  return data.places.map(([x, y]) => [x0 + (x - camera.x) * size, y0 + (y - camera.y) * size]);
}

/** Zooms about a point, given in pixels from the canvas's middle. @param {number} factor */
export function zoomMap(factor, right = 0, down = 0) {
  const before = span();
  camera.zoom = Math.min(Math.max(camera.zoom * factor, 1), 200);
  const shift = 1 / before - 1 / span();
  camera.x = camera.zoom > 1 ? camera.x + right * shift : 0.5;
  camera.y = camera.zoom > 1 ? camera.y + down * shift : 0.5;
  paintSoon();
}

function paintSoon() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(paintMap);
}

function paintMap() {
  const [pen, points, style] = [penOf(map), onCanvas(), getComputedStyle(map)];
  const { clientWidth: width, clientHeight: height } = map;
  [map.width, map.height] = [width * devicePixelRatio, height * devicePixelRatio];
  pen.scale(devicePixelRatio, devicePixelRatio);
  const lit = new Set(view.rows);
  const seen = data.order.filter((row) => {
    const [x, y] = points[row];
    return Math.min(x, y, width - x, height - y) > -THUMBNAIL / 2;
  });
  const dot = Math.min(Math.max(150 / Math.sqrt(seen.length), 1.5), 6);
  for (const row of seen) {
    const size = lit.has(row) ? dot + 1.5 : dot;
    pen.globalAlpha = lit.has(row) ? 1 : 0.45;
    pen.fillStyle = colourOf(work.clusters[row]);
    pen.fillRect(points[row][0] - size / 2, points[row][1] - size / 2, size, size);
  }
  pen.globalAlpha = 1;
  const close = data.sheets.plain.length && camera.zoom >= THUMBNAIL_ZOOM;
  pictured = close ? paintThumbnails(pen, seen, points) : [];
  if (!close) paintNumbers(pen, points, style);

  pen.strokeStyle = style.color;
  pen.lineWidth = 2;
  pen.beginPath();
  if (view.cursor >= 0) pen.arc(...points[view.cursor], close ? 32 : 7, 0, 2 * Math.PI);
  pen.stroke();
  if (drag?.lasso) pen.stroke(outline(drag.path));
}

/**
 * Draws one image for each cell of a grid that moves with the map; returns those rows.
 * @param {CanvasRenderingContext2D} pen @param {number[]} seen @param {Point[]} points
 */
function paintThumbnails(pen, seen, points) {
  const cells = span() / THUMBNAIL;
  /** @type {Map<string, {row: number, off: number}>} */
  const best = new Map();
  for (const row of seen) {
    const [x, y] = data.places[row].map((value) => value * cells);
    const cell = `${Math.round(x)} ${Math.round(y)}`;
    const off = row === view.cursor ? -1 : Math.hypot(x - Math.round(x), y - Math.round(y));
    if (off < (best.get(cell)?.off ?? 1)) best.set(cell, { row, off });
  }
  const rows = [...best.values()].sort((a, b) => b.off - a.off).map(({ row }) => row);
  const size = FRAMED - 4;
  for (const row of rows) {
    const [x, y] = points[row].map((value) => value - size / 2);
    pen.fillStyle = colourOf(work.clusters[row]);
    pen.fillRect(x - 2, y - 2, FRAMED, FRAMED);
    drawPicture(pen, row, x, y, size);
  }
  return rows;
}

/** @param {CanvasRenderingContext2D} pen @param {Point[]} points @param {CSSStyleDeclaration} style */
function paintNumbers(pen, points, style) {
  Object.assign(pen, { font: "bold 13px system-ui", textAlign: "center", lineWidth: 3 });
  Object.assign(pen, { fillStyle: style.color, strokeStyle: style.backgroundColor });
  for (const { cluster, rows } of view.clusters) {
    const median = (/** @type {number} */ axis) =>
      Float32Array.from(rows, (row) => points[row][axis]).sort()[rows.length >> 1];
    const [x, y] = [median(0), median(1) + 4];
    pen.strokeText(String(cluster), x, y);
    pen.fillText(String(cluster), x, y);
  }
}

/** @param {Point[]} path */
const outline = (path) => new Path2D(`M${path.join("L")}Z`);

map.onwheel = (event) => {
  event.preventDefault();
  const factor = Math.exp(-event.deltaY * (event.deltaMode ? 0.06 : 0.002));
  zoomMap(factor, event.offsetX - map.clientWidth / 2, event.offsetY - map.clientHeight / 2);
};

map.onpointerdown = (event) => {
  map.setPointerCapture(event.pointerId);
  drag = { path: [[event.offsetX, event.offsetY]], lasso: event.shiftKey || lassoMode.checked };
};

map.onpointermove = ({ offsetX, offsetY }) => {
  if (!drag) return;
  const [x, y] = drag.path[drag.path.length - 1];
  drag.path.push([offsetX, offsetY]);
  if (!drag.lasso) {
    camera.x -= (offsetX - x) / span();
    camera.y -= (offsetY - y) / span();
  }
  paintSoon();
};

map.onpointercancel = () => {
  drag = null;
};

map.onpointerup = ({ offsetX, offsetY }) => {
  if (!drag) return;
  const [{ path, lasso }, points] = [drag, onCanvas()];
  const away = (/** @type {Point} */ [x, y]) => Math.hypot(x - offsetX, y - offsetY);
  drag = null;
  if (path.every((point) => away(point) < 4)) {
    const offset = (/** @type {Point} */ [x, y]) =>
      Math.max(Math.abs(x - offsetX), Math.abs(y - offsetY));
    const uppermost = pictured.findLast((row) => offset(points[row]) <= FRAMED / 2);
    const near = (pictured.length ? pictured : data.order).filter(
      (row) => away(points[row]) < THUMBNAIL / 2,
    );
    const chosen = uppermost ?? near.sort((a, b) => away(points[a]) - away(points[b]))[0];
    if (chosen !== undefined) reveal(chosen);
  } else if (lasso) {
    const [pen, loop] = [penOf(make("canvas")), outline(path)];
    const inSight = (/** @type {Point} */ [x, y]) =>
      Math.min(x, y, map.clientWidth - x, map.clientHeight - y) >= 0;
    const caught = data.order.filter(
      (row) => inSight(points[row]) && pen.isPointInPath(loop, ...points[row]),
    );
    if (caught.length) showFound("Lasso", caught, caught);
  }
  paintSoon();
};

painters.push(paintSoon);
new ResizeObserver(paintSoon).observe(map);
matchMedia("(prefers-color-scheme: dark)").onchange = paintSoon;
