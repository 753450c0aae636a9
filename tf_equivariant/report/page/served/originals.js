// The original image for the viewer, and the controls for its channels and contrast.

import { byId, make, write } from "../dom.js";
import { view } from "../view.js";
import { fitViewer, putOnStage } from "../viewer.js";
import { frameAround } from "./frames.js";
import { addressFor, ask } from "./requests.js";

/**
 * @typedef {object} Facts
 * @property {number} width
 * @property {number} height
 * @property {number} channels
 * @property {string} type That of its stored values, such as "uint16".
 * @property {number} least
 * @property {number} greatest
 */

const channelMenu = byId("channel", HTMLSelectElement);
const [blackSlider, whiteSlider] = ["black", "white"].map((id) => byId(id, HTMLInputElement));
/** `Contrast` of `application/pictures.py`. It carries over to the next image, for comparison. */
let contrast = /** @type {Record<string, string>} */ ({});
const frameBox = byId("inFrame", HTMLInputElement);
/** @type {HTMLElement | undefined} */
let latestPicture;

/** @param {number} row */
export function originalOf(row) {
  write(byId("format", HTMLElement), "");
  ask(`originals/${row}/facts`).then(
    (facts) => view.cursor === row && showFacts(facts),
    () => write(byId("format", HTMLElement), "The image cannot be read."),
  );
  return originalPicture(row);
}

/** @param {number} row */
function originalPicture(row) {
  const channel = channelMenu.value ? { channel: channelMenu.value } : undefined;
  const src = addressFor(`originals/${row}`, { ...contrast, ...channel });
  latestPicture = frameBox.checked
    ? frameAround(row, { ...contrast, ...channel })
    : make("img", { src, alt: "", draggable: false });
  return latestPicture;
}

/** @param {Facts} facts */
function showFacts({ width, height, channels, type, least, greatest }) {
  write(byId("format", HTMLElement), `${width} × ${height}, ${type}`);
  channelMenu.hidden = channels < 2;
  while (channelMenu.length > channels + 1) channelMenu.remove(channelMenu.length - 1);
  for (let value = channelMenu.length - 1; value < channels; value++) {
    channelMenu.append(make("option", { value: String(value), textContent: `Channel ${value}` }));
  }
  const [black, white] = [contrast.black ?? least, contrast.white ?? greatest].map(Number);
  const limits = { min: Math.min(least, black, white), max: Math.max(greatest, black, white) };
  const step = type.startsWith("float") ? "any" : "1";
  Object.assign(blackSlider, limits, { step, value: black });
  Object.assign(whiteSlider, limits, { step, value: white });
  showLimits();
}

function showLimits() {
  const ends = [contrast.black, contrast.white].map((text) => Number(Number(text).toPrecision(5)));
  write(byId("limits", HTMLElement), contrast.black ? ends.join(" to ") : "");
}

/** Shows the image anew, once it has come, so that it does not blink. @param {typeof contrast} chosen */
function adjust(chosen) {
  contrast = chosen;
  const picture = originalPicture(view.cursor);
  picture.onload = () => picture === latestPicture && putOnStage(picture);
  showLimits();
}

for (const slider of [blackSlider, whiteSlider]) {
  slider.onchange = () => adjust({ black: blackSlider.value, white: whiteSlider.value });
}
channelMenu.onchange = () => adjust(contrast);
frameBox.onchange = () => {
  adjust(contrast);
  fitViewer();
};
byId("autoContrast", HTMLElement).onclick = () => adjust({ auto: "true" });
byId("modelContrast", HTMLElement).onclick = () => {
  channelMenu.value = "";
  [blackSlider.value, whiteSlider.value] = [blackSlider.min, whiteSlider.max];
  adjust({});
};
