// The bars above the images, and the panel about the chosen image and its neighbours.

import { wholeCluster } from "./actions.js";
import { colourOfCluster } from "./colours.js";
import { data, remembered } from "./data.js";
import { byId, counted, figure, keyedChildren, make, percent, write } from "./dom.js";
import { batchOf } from "./navigation.js";
import { pictureKey, pictureOf } from "./pictures.js";
import { describeTarget } from "./target.js";
import { nameBox } from "./typing.js";
import { isOpen, pageOf, painters, reveal, view } from "./view.js";
import { backend, isInBulk, labelCounts, predictionOf, work } from "./work.js";

/** How a label was given, by its source. @type {Record<string, string>} */
const GIVEN = {
  single: "given to this image",
  checked: "confirmed",
  selection: "given in bulk, to a selection",
  cluster: "given in bulk, to its cluster",
  accepted: "accepted in bulk",
  file: "from a file",
};
/** The cursor's neighbours, once they are known. */
let nearby = { row: -1, rows: /** @type {number[]} */ ([]) };

const countInBulk = remembered(
  () => [work.sources],
  () => data.order.filter(isInBulk).length,
);

function paintBars() {
  const selected = view.selection.size;
  const labelled = [...labelCounts().values()].reduce((sum, count) => sum + count, 0);
  const inBulk = countInBulk();
  const total = view.shown.reduce((sum, group) => sum + group.size, 0);
  const listed = total > view.rows.length ? `${figure(view.rows.length)} of ` : "";
  const isPageSelected = pageOf().every((row) => view.selection.has(row));
  const hasMorePages = view.rows.length > pageOf().length;
  const [apply, target] = describeTarget(nameBox.value);
  const batch = view.keys.length === 1 ? batchOf(view.shown[0].cluster ?? -1) : undefined;
  const texts = {
    progress: `${figure(labelled)} labelled${inBulk ? `, ${figure(inBulk)} in bulk` : ""}`,
    title: view.shown.map((group) => group.title).join(" + "),
    size: `${listed}${counted(Math.max(total, view.rows.length), "image")}${selected ? `, ${figure(selected)} selected` : ""}`,
    apply: apply || "Label",
    target,
    unlabel: isOpen("predicted") ? "Reject" : "Unlabel",
    split: selected ? "Split off" : "Halve",
    selectAll: isPageSelected && hasMorePages ? `All ${figure(view.rows.length)}` : "Page",
    batch: batch
      ? `This may be one batch, and not one kind: ${percent(batch.share)} of it has the ${batch.column} ${batch.value}, against ${percent(batch.elsewhere)} of the other images.`
      : "",
  };
  for (const [id, text] of Object.entries(texts)) write(byId(id, HTMLElement), text);
  const hasLabels = [...view.selection].some((row) => work.labels[row]);
  const enabled = {
    undo: backend.steps().past > 0,
    redo: backend.steps().future > 0,
    merge: view.keys.length > 1,
    split: selected > 0 || wholeCluster() !== null,
    unlabel: isOpen("predicted") ? selected > 0 : hasLabels,
    selectAll: view.rows.length > 0,
    selectToCursor: view.cursor >= 0,
    selectNone: selected > 0,
  };
  for (const [id, on] of Object.entries(enabled)) byId(id, HTMLButtonElement).disabled = !on;
  // A disabled button would stop Enter from submitting, and so from saying why nothing happens.
  byId("apply", HTMLElement).ariaDisabled = String(!apply);
  byId("update", HTMLElement).hidden = !view.isOutdated;
  byId("upright", HTMLInputElement).checked = view.upright;
  byId("hideLabelled", HTMLInputElement).checked = view.hideLabelled;
}

/** @param {number} row */
function factsOf(row) {
  const [label, prediction] = [work.labels[row], predictionOf(row)];
  const guess =
    prediction && `, predicted ${prediction} (${percent(work.fit?.confidence[row] ?? 0)})`;
  const isInPlace = work.clusters[row] === data.clusters[row];
  return [
    label ? `${label} (${GIVEN[work.sources[row]] ?? GIVEN.file})` : `No label${guess}`,
    `cluster ${work.clusters[row]}${isInPlace ? `, confidence ${data.confidence[row]}` : ""}`,
    `novelty ${data.novelty[row]}${data.novelty[row] > 1 ? ", an outlier" : ""}`,
    ...data.columns.flatMap(({ name, values, codes }) =>
      codes[row] < 0 ? [] : [`${name} ${values[codes[row]]}`],
    ),
  ];
}

const showPicture = keyedChildren(byId("picture", HTMLElement), (key) =>
  pictureOf(Number.parseInt(key, 10)),
);

const showNeighbours = keyedChildren(byId("neighbours", HTMLElement), (key) => {
  const row = Number.parseInt(key, 10);
  return make("button", { onclick: () => reveal(row) }, pictureOf(row));
});

function paintImage() {
  const row = view.cursor;
  // The panel keeps its room while it is empty, so that the map does not jump.
  byId("image", HTMLElement).classList.toggle("empty", row < 0);
  if (row < 0) return;
  showPicture([pictureKey(row)]);
  write(byId("id", HTMLElement), data.ids[row]);
  write(byId("facts", HTMLElement), factsOf(row).join(" · "));
  if (nearby.row !== row) {
    nearby = { row, rows: [] };
    backend.neighbours(row).then((rows) => {
      if (nearby.row !== row) return;
      nearby = { row, rows };
      if (view.cursor === row) paintImage();
    });
  }
  for (const [at, button] of showNeighbours(nearby.rows.map(pictureKey)).entries()) {
    const other = nearby.rows[at];
    button.title = `${data.ids[other]}\n${work.labels[other]}`.trim();
    button.style.setProperty("--colour", colourOfCluster(work.clusters[other]));
  }
}

nameBox.oninput = paintBars;
painters.push(paintBars, paintImage);
