// Starts the labelling application, whose labels the server keeps on disk.

import "../controls.js";
import { data } from "../data.js";
import { byId, counted, say } from "../dom.js";
import { loadPictures } from "../pictures.js";
import { downloadTable } from "../table.js";
import { relist } from "../view.js";
import { backend, work } from "../work.js";
import { connect, isFitting, newKey, send } from "./connection.js";
import {
  noteStep,
  performOnServer,
  recallSteps,
  redoOnServer,
  servedSteps,
  undoOnServer,
} from "./history.js";
import { originalOf } from "./originals.js";
import { addressFor, ask, link } from "./requests.js";

/** @param {File} file */
async function upload(file) {
  const reader = new FileReader();
  await new Promise((resolve) => {
    reader.onloadend = resolve;
    reader.readAsDataURL(file);
  });
  const [key, content] = [newKey(), String(reader.result).split(",")[1] ?? ""];
  noteStep({ key });
  send({ kind: "load", key, name: file.name, content });
}

/** Downloads the labels on show, which include any that cannot be saved at present. */
function download() {
  /** @type {[string, string][]} */
  const pairs = data.ids.flatMap((id, row) => (work.labels[row] ? [[id, work.labels[row]]] : []));
  downloadTable(pairs, "labels.csv");
  say(`Downloaded a copy of ${counted(pairs.length, "label")}.`);
}

/** @type {import("../work.js").Backend} */
const onServer = {
  perform: performOnServer,
  undo: undoOnServer,
  redo: redoOnServer,
  steps: servedSteps,
  load: upload,
  save: download,
  neighbours: (row) => ask(`neighbours/${row}`).catch(() => []),
  original: originalOf,
  thumbnail: (row) => addressFor(`thumbnails/${row}`, { attempt: String(link.recoveries) }),
  isFitting,
};
Object.assign(backend, onServer);
byId("reload", HTMLElement).onclick = () => location.reload();
byId("setAside", HTMLElement).onclick = () => send({ kind: "set aside", key: newKey() });
byId("dismiss", HTMLElement).onclick = () => {
  byId("merged", HTMLElement).hidden = true;
};

await Promise.all([loadPictures(), connect()]);
recallSteps();
relist();
document.body.ariaBusy = "false";
