// Dragging, pinching and the wheel, for the map and for the image at full size.

/** @typedef {[number, number]} Point In pixels, from the element's top left corner. */

/**
 * @typedef {object} Gestures
 * @property {(right: number, down: number) => void} pan
 * @property {(factor: number, about: Point) => void} zoom
 * @property {(point: Point) => void} [tap]
 * @property {(event: PointerEvent) => boolean} [traces] Whether a drag draws a path, and does not pan.
 * @property {(path: Point[], isDone: boolean) => void} [trace] An empty path cancels it.
 */

/** A press that moves less than this many pixels is a tap. */
const TAP_DISTANCE = 6;

/** @param {Point} a @param {Point} b */
export const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);

/** @param {HTMLElement} element @param {Gestures} on */
export function watchGestures(element, on) {
  /** Where each finger is. @type {Map<number, Point>} */
  const fingers = new Map();
  /** That of a single finger. @type {Point[]} */
  let path = [];
  let isTracing = false;

  /** @param {MouseEvent} event @returns {Point} */
  function pointOf({ clientX, clientY }) {
    const { left, top } = element.getBoundingClientRect();
    return [clientX - left, clientY - top];
  }

  function cancelPath() {
    if (isTracing) on.trace?.([], false);
    [path, isTracing] = [[], false];
  }

  element.onwheel = (event) => {
    event.preventDefault();
    on.zoom(Math.exp(-event.deltaY * (event.deltaMode ? 0.06 : 0.002)), pointOf(event));
  };

  element.onpointerdown = (event) => {
    if (event.button) return;
    element.setPointerCapture(event.pointerId);
    fingers.set(event.pointerId, pointOf(event));
    if (fingers.size > 1) cancelPath();
    else [path, isTracing] = [[pointOf(event)], on.traces?.(event) ?? false];
  };

  element.onpointermove = (event) => {
    const [from, to] = [fingers.get(event.pointerId), pointOf(event)];
    if (!from) return;
    fingers.set(event.pointerId, to);
    if (path.length) path.push(to);
    if (isTracing) return on.trace?.(path, false);
    on.pan((to[0] - from[0]) / fingers.size, (to[1] - from[1]) / fingers.size);
    const other = [...fingers.values()].find((point) => point !== to);
    if (!other) return;
    const factor = Math.max(distance(to, other), 1) / Math.max(distance(from, other), 1);
    on.zoom(factor, [(to[0] + other[0]) / 2, (to[1] + other[1]) / 2]);
  };

  element.onpointerup = element.onpointercancel = (event) => {
    fingers.delete(event.pointerId);
    const [drawn, wasTracing] = [path, isTracing];
    cancelPath();
    if (!drawn.length || event.type === "pointercancel") return;
    if (drawn.every((point) => distance(point, drawn[0]) < TAP_DISTANCE)) on.tap?.(drawn[0]);
    else if (wasTracing) on.trace?.(drawn, true);
  };
}
