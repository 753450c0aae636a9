// A region in its frame, among the frame's other regions, which are coloured as the map is.

import { colouring, css } from "../colours.js";
import { data } from "../data.js";
import { make } from "../dom.js";
import { painters, view } from "../view.js";
import { predictionOf, work } from "../work.js";
import { addressFor, ask } from "./requests.js";

/**
 * @typedef {object} Surroundings
 * @property {[number, number]} size That of the picture, in pixels.
 * @property {number} anchor A row whose picture is the same, so that the browser need not fetch it.
 * @property {number[]} rows The regions in it.
 * @property {[number, number, number, number][]} boxes Theirs, in the picture's pixels.
 */

/** The outlines on show, by row. @type {Map<number, HTMLElement>} */
let outlines = new Map();

/**
 * Returns an element that fills with the frame, and then says "load" as a picture does.
 * @param {number} row @param {Record<string, string>} contrast
 */
export function frameAround(row, contrast) {
  const holder = make("div", { className: "surroundings" });
  ask(`frames/${row}/regions`).then(
    (/** @type {Surroundings} */ { size: [width, height], anchor, rows, boxes }) => {
      if (view.cursor !== row) return;
      const src = addressFor(`frames/${anchor}`, contrast);
      const drawn = boxes.map(([x, y, wide, tall], at) => {
        const outline = make("div");
        outline.dataset.row = String(rows[at]);
        outline.style.cssText = `left: ${x}px; top: ${y}px; width: ${wide}px; height: ${tall}px`;
        return /** @type {const} */ ([rows[at], outline]);
      });
      outlines = new Map(drawn);
      holder.append(make("img", { src, width, height, alt: "", draggable: false }));
      holder.append(...outlines.values());
      paintOutlines();
      holder.dispatchEvent(new Event("load"));
    },
    () => {}, // The line about the image's format reports the same fault.
  );
  return holder;
}

function paintOutlines() {
  for (const [row, outline] of view.enlarged ? outlines : []) {
    outline.style.setProperty("--colour", css(colouring().of(row)));
    outline.classList.toggle("chosen", row === view.cursor);
    outline.title = `${data.ids[row]}\n${work.labels[row] || predictionOf(row)}`.trim();
  }
}

painters.push(paintOutlines);
