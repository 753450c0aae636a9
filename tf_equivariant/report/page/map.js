// The map: dots when zoomed out, thumbnails when zoomed in, and lasso selection.

import { colouring, css, isColouredByCluster } from "./colours.js";
import { data, remembered } from "./data.js";
import { byId, make, penOf } from "./dom.js";
import { watchGestures } from "./gestures.js";
import { clusterRows, found } from "./groups.js";
import { drawPicture, hasPictures } from "./pictures.js";
import { painters, reveal, select, show, view } from "./view.js";
import { work } from "./work.js";

/** @typedef {import("./gestures.js").Point} Point */

/** Pixels between the centres of neighbouring thumbnails. */
const THUMBNAIL = 44;
/** Pixels across a picture and its coloured frame. */
const FRAMED = THUMBNAIL - 4;
const MARGIN = 24; // pixels
/** From this zoom on, the map shows thumbnails. */
const THUMBNAIL_ZOOM = 2;
const MAX_ZOOM = 200;
/** The opacity, out of 255, of the dots of images that are not in the gallery's list. */
const DIMMED = 90;
/** With more clusters than this, only the open ones are numbered. */
const MAX_NUMBERED = 60;
const DARK = "(prefers-color-scheme: dark)";
const map = byId("map", HTMLCanvasElement);
const lassoMode = byId("lasso", HTMLInputElement);
const camera = { zoom: 1, x: 0.5, y: 0.5 };
const [mapXs, mapYs] = [0, 1].map((axis) => Float32Array.from(data.places, (xy) => xy[axis]));
/** The lasso that is being drawn. @type {Point[]} */
let loop = [];
/** The rows that are drawn as pictures, the uppermost last. @type {number[]} */
let pictured = [];
let [nextFrame, followed] = [0, -1];

/** Returns the length of the map's side, in pixels. */
const span = () =>
  camera.zoom * Math.max(Math.min(map.clientWidth, map.clientHeight) - 2 * MARGIN, 1);

/** Returns functions from a row to its place on the canvas, and to whether that is in sight. */
function projection(margin = 0) {
  const [size, width, height] = [span(), map.clientWidth, map.clientHeight];
  const xOf = (/** @type {number} */ row) => width / 2 + (mapXs[row] - camera.x) * size;
  const yOf = (/** @type {number} */ row) => height / 2 + (mapYs[row] - camera.y) * size;
  const inSight = (/** @type {number} */ row) =>
    Math.min(xOf(row), yOf(row), width - xOf(row), height - yOf(row)) >= -margin;
  return { xOf, yOf, inSight };
}

/** Zooms about the selected image if it is in sight, or else the middle. @param {number} factor */
export function zoomMap(factor) {
  const [{ xOf, yOf, inSight }, row] = [projection(), view.cursor];
  if (row >= 0 && inSight(row)) zoomAbout(factor, [xOf(row), yOf(row)]);
  else zoomAbout(factor, [map.clientWidth / 2, map.clientHeight / 2]);
}

/** @param {number} factor @param {Point} point */
function zoomAbout(factor, [x, y]) {
  const [right, down] = [x - map.clientWidth / 2, y - map.clientHeight / 2];
  const before = span();
  camera.zoom = Math.min(Math.max(camera.zoom * factor, 1), MAX_ZOOM);
  camera.x += right * (1 / before - 1 / span());
  camera.y += down * (1 / before - 1 / span());
  paintSoon();
}

export function resetMap() {
  Object.assign(camera, { zoom: 1, x: 0.5, y: 0.5 });
  paintSoon();
}

function paintSoon() {
  cancelAnimationFrame(nextFrame);
  nextFrame = requestAnimationFrame(paintMap);
}

function followCursor() {
  const row = view.cursor;
  if (row !== followed && row >= 0 && !projection(-MARGIN / 2).inSight(row)) {
    Object.assign(camera, { x: mapXs[row], y: mapYs[row] });
  }
  followed = row;
  paintSoon();
}

function paintMap() {
  const [pen, style] = [penOf(map), getComputedStyle(map)];
  map.width = Math.max(map.clientWidth * devicePixelRatio, 1);
  map.height = Math.max(map.clientHeight * devicePixelRatio, 1);
  const { xOf, yOf } = projection();
  paintDots(pen);
  pen.scale(devicePixelRatio, devicePixelRatio);
  const isClose = hasPictures() && camera.zoom >= THUMBNAIL_ZOOM;
  pictured = isClose ? paintThumbnails(pen, backdrop().seen, style) : [];
  if (!isClose && isColouredByCluster()) paintNumbers(pen, style);

  Object.assign(pen, { strokeStyle: style.color, lineWidth: 2 });
  pen.beginPath();
  if (view.cursor >= 0) pen.arc(xOf(view.cursor), yOf(view.cursor), isClose ? 32 : 7, 0, 7);
  pen.stroke();
  if (loop.length) pen.stroke(outline(loop));
}

/** The rows in sight, and a picture of them as dimmed dots. Most repaints leave it as it is. */
const backdrop = remembered(
  () => [camera.zoom, camera.x, camera.y, map.width, map.height, colouring()],
  () => {
    const seen = data.order.filter(projection(THUMBNAIL / 2).inSight);
    const picture = new ImageData(map.width, map.height);
    const dot = Math.min(Math.max(150 / Math.sqrt(seen.length), 1), 6);
    plotDots(picture, seen, dot, DIMMED);
    return { seen, picture, dot };
  },
);

/** @param {CanvasRenderingContext2D} pen */
function paintDots(pen) {
  const { seen, dot, picture: dimmed } = backdrop();
  const picture = new ImageData(dimmed.data.slice(), dimmed.width);
  const [selected, isDark] = [[...view.selection], matchMedia(DARK).matches];
  plotDots(picture, view.rows, view.rows.length > seen.length / 2 ? dot : dot + 1.5, 255);
  plotDots(picture, selected, dot + 3, 255, isDark ? 0xffffff : 0);
  plotDots(picture, selected, dot + 1, 255);
  pen.putImageData(picture, 0, 0);
}

/**
 * Sets the pixels themselves, since a call for each dot would take too long on a large set.
 * @param {ImageData} picture @param {number[]} rows @param {number} side
 * @param {number} opacity @param {number} [colour] By default each row's own.
 */
function plotDots({ data: bytes, width, height }, rows, side, opacity, colour) {
  const [pixels, ratio, colourOf] = [
    new Uint32Array(bytes.buffer),
    devicePixelRatio,
    colouring().of,
  ];
  const [size, { xOf, yOf }] = [Math.max(Math.round(side * ratio), 1), projection()];
  for (const row of rows) {
    const left = Math.round(xOf(row) * ratio - size / 2);
    const top = Math.round(yOf(row) * ratio - size / 2);
    if (left < 0 || top < 0 || left + size > width || top + size > height) continue;
    const rgb = colour ?? colourOf(row);
    // The bytes are red, green, blue and opacity, and every browser is little-endian.
    const value = (opacity << 24) | ((rgb & 255) << 16) | (rgb & 0xff00) | (rgb >> 16);
    for (let y = top; y < top + size; y++) {
      for (let x = left; x < left + size; x++) pixels[y * width + x] = value;
    }
  }
}

/**
 * Draws one image for each cell of a grid that moves with the map; returns those rows.
 * @param {CanvasRenderingContext2D} pen @param {number[]} seen @param {CSSStyleDeclaration} style
 */
function paintThumbnails(pen, seen, style) {
  const [cells, { xOf, yOf }] = [span() / THUMBNAIL, projection()];
  /** @type {Map<number, {row: number, off: number}>} */
  const best = new Map();
  for (const row of seen) {
    const [x, y] = [mapXs[row] * cells, mapYs[row] * cells];
    const cell = Math.round(x) + Math.round(y) * Math.ceil(cells + 1);
    const off = row === view.cursor ? -1 : Math.hypot(x - Math.round(x), y - Math.round(y));
    if (off < (best.get(cell)?.off ?? 1)) best.set(cell, { row, off });
  }
  const rows = [...best.values()].sort((a, b) => b.off - a.off).map(({ row }) => row);
  const [size, accent] = [FRAMED - 4, style.accentColor];
  for (const row of rows) {
    const [x, y] = [xOf(row) - size / 2, yOf(row) - size / 2];
    pen.fillStyle = style.color;
    if (view.selection.has(row)) pen.fillRect(x - 5, y - 5, FRAMED + 6, FRAMED + 6);
    pen.fillStyle = css(colouring().of(row));
    pen.fillRect(x - 2, y - 2, FRAMED, FRAMED);
    drawPicture(pen, row, x, y, size, paintSoon);
    // A labelled picture has a folded corner.
    pen.fillStyle = accent;
    if (work.labels[row]) pen.fill(new Path2D(`M${x + size - 13},${y}h13v13Z`));
  }
  return rows;
}

/** By cluster, the row that is nearest to its median. */
const centralRows = remembered(
  () => [work.clusters],
  () =>
    [...clusterRows()].map(([cluster, rows]) => {
      const [x, y] = [mapXs, mapYs].map(
        (axis) => Float32Array.from(rows, (row) => axis[row]).sort()[rows.length >> 1],
      );
      const away = (/** @type {number} */ row) => Math.hypot(mapXs[row] - x, mapYs[row] - y);
      return [cluster, rows.reduce((best, row) => (away(row) < away(best) ? row : best))];
    }),
);

/** @param {CanvasRenderingContext2D} pen @param {CSSStyleDeclaration} style */
function paintNumbers(pen, style) {
  Object.assign(pen, { font: "bold 13px system-ui", textAlign: "center", lineWidth: 3 });
  Object.assign(pen, { fillStyle: style.color, strokeStyle: style.backgroundColor });
  const { xOf, yOf } = projection();
  for (const [cluster, row] of centralRows()) {
    if (centralRows().length > MAX_NUMBERED && !view.keys.includes(`cluster ${cluster}`)) continue;
    pen.strokeText(String(cluster), xOf(row), yOf(row) + 4);
    pen.fillText(String(cluster), xOf(row), yOf(row) + 4);
  }
}

/** @param {Point[]} path */
const outline = (path) => new Path2D(`M${path.join("L")}Z`);

/** @param {Point} point */
function chooseOnMap([x, y]) {
  const { xOf, yOf } = projection();
  const away = (/** @type {number} */ row) => Math.hypot(xOf(row) - x, yOf(row) - y);
  const uppermost = pictured.findLast(
    (row) => Math.max(Math.abs(xOf(row) - x), Math.abs(yOf(row) - y)) <= FRAMED / 2,
  );
  const near = (pictured.length ? pictured : data.order).filter((row) => away(row) < THUMBNAIL / 2);
  const chosen = uppermost ?? near.sort((a, b) => away(a) - away(b))[0];
  if (chosen !== undefined) reveal(chosen);
}

/** @param {Point[]} path */
function catchInLasso(path) {
  // Looking a point up in a picture of the loop is far quicker than testing it against the path.
  const [width, height] = [map.clientWidth + 1, map.clientHeight + 1];
  const pen = penOf(make("canvas", { width, height }));
  pen.fill(outline(path));
  const [inside, { xOf, yOf, inSight }] = [
    pen.getImageData(0, 0, width, height).data,
    projection(),
  ];
  const opacityAt = (/** @type {number} */ row) =>
    inside[4 * (Math.floor(yOf(row)) * width + Math.floor(xOf(row))) + 3];
  const caught = data.order.filter((row) => inSight(row) && opacityAt(row) > 127);
  if (!caught.length) return;
  found.lasso = caught;
  show(["lasso"]);
  followed = view.rows[0];
  select(view.rows);
}

watchGestures(map, {
  pan(right, down) {
    camera.x -= right / span();
    camera.y -= down / span();
    paintSoon();
  },
  zoom: zoomAbout,
  tap: chooseOnMap,
  traces: (event) => event.shiftKey || lassoMode.checked,
  trace(path, isDone) {
    loop = isDone ? [] : path;
    if (isDone) catchInLasso(path);
    paintSoon();
  },
});
painters.push(followCursor);
new ResizeObserver(paintSoon).observe(map);
matchMedia(DARK).onchange = paintSoon;
