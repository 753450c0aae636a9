// Starts the report, whose labels the browser keeps.

import "../controls.js";
import { loadPictures, pictureOf } from "../pictures.js";
import { relist, showNews } from "../view.js";
import { backend, work } from "../work.js";
import {
  performInBrowser,
  redo,
  restore,
  storedSteps,
  syncWithOtherTabs,
  undo,
} from "./changes.js";
import { report } from "./data.js";
import { loadLabels, saveLabels } from "./files.js";
import { announceReview } from "./review.js";

/** @type {import("../work.js").Backend} */
const inBrowser = {
  perform: performInBrowser,
  undo,
  redo,
  steps: storedSteps,
  load: loadLabels,
  save: saveLabels,
  neighbours: async (row) => report.neighbours[row],
  original: pictureOf,
};
Object.assign(backend, inBrowser);
work.suggested = report.suggested;

await loadPictures();
await restore();
relist();
announceReview();
window.onstorage = () => {
  syncWithOtherTabs();
  showNews();
};
document.body.ariaBusy = "false";
