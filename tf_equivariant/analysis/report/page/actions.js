// What the user can do to the work.

import { data } from "./data.js";
import { counted, make, say } from "./dom.js";
import { moveCursor } from "./gallery.js";
import { wholeCluster } from "./panels.js";
import { readTable, writeTable } from "./table.js";
import { refresh, show, view } from "./view.js";
import { change, withValue, work } from "./work.js";

/** Returns a function that spells each label as it was first spelt: the verbs refuse two ways. */
function speller() {
  const plain = (/** @type {string} */ name) =>
    name.normalize("NFKC").toLowerCase().replace(/\.+$/, "");
  const known = new Set([...work.labels, ...work.elsewhere.map(([, label]) => label)]);
  const usual = new Map([...known].map((name) => [plain(name), name]));
  return (/** @type {string} */ typed) => {
    const name = typed.normalize("NFC").trim();
    if (!usual.has(plain(name))) usual.set(plain(name), name);
    return data.reserved.includes(name) ? "" : (usual.get(plain(name)) ?? name);
  };
}

/**
 * Labels the selection. With none, it labels what is on show, but for the images that were
 * given a label other than their group's name.
 * @param {string} typed
 */
export function applyLabel(typed) {
  const [renamed] = view.selection.size ? [] : view.labels.filter((g) => view.shown.includes(g));
  const spelt = speller()(typed);
  const name = spelt && spelt === renamed?.name ? typed.normalize("NFC").trim() : spelt;
  if (!name) return say(typed.trim() && `“${typed}” would be read as no label; choose another.`);
  const own = ["", ...view.shown.map((group) => group.name)];
  const unset = view.rows.filter((row) => own.includes(work.labels[row]));
  const rows = view.selection.size ? [...view.selection] : unset;
  const kept = view.selection.size ? 0 : view.rows.length - rows.length;
  const [cluster, single] = [wholeCluster(), view.selection.size === 1];
  const next = view.rows[view.rows.indexOf(rows[0]) + 1];
  const old = renamed && rows.length === renamed.rows.length ? renamed.name : null;
  change({
    labels: withValue(work.labels, rows, name),
    elsewhere: work.elsewhere.map(([id, label]) => [id, label === old ? name : label]),
  });
  const others = kept ? ` ${counted(kept, "other")} kept a different label.` : "";
  say(`Labelled ${counted(rows.length, "image")} “${name}”.${others}`);
  // On to the next thing to label.
  if (cluster) stepCluster(1);
  else if (single && next !== undefined) show(view.keys, [next]);
  else show(renamed ? [`label ${name}`] : view.keys);
}

export function removeLabels() {
  const rows = [...view.selection].filter((row) => work.labels[row]);
  if (!rows.length) return;
  change({ labels: withValue(work.labels, rows, "") });
  say(`Removed ${counted(rows.length, "label")}.`);
  refresh();
}

export function merge() {
  const [{ cluster, key }, ...others] = view.shown;
  if (cluster === undefined || !others.length) return say("Ctrl-click two or more clusters first.");
  const rows = others.flatMap((group) => group.rows);
  change({ clusters: withValue(work.clusters, rows, cluster) });
  say(`Merged ${counted(others.length, "cluster")} into cluster ${cluster}.`);
  show([key]);
}

/** Makes a cluster of the selection; or with none, of one half of the cluster on show. */
export function split() {
  const whole = wholeCluster();
  const rows = whole ? smallerHalf(whole.rows) : [...view.selection];
  if (!rows.length) return say("Select the images to split off.");
  const cluster = view.clusters.reduce((n, g) => Math.max(n, (g.cluster ?? 0) + 1), data.unused);
  change({ clusters: withValue(work.clusters, rows, cluster) });
  say(`Moved ${counted(rows.length, "image")} to a new cluster, ${cluster}.`);
  show([`cluster ${cluster}`]);
}

/** Divides rows by two-means on the map. @param {number[]} rows */
function smallerHalf(rows) {
  const centre = (/** @type {number[]} */ some) =>
    [0, 1].map((axis) => some.reduce((sum, row) => sum + data.places[row][axis], 0) / some.length);
  const away = (/** @type {number} */ row, /** @type {number[]} */ [x, y]) =>
    Math.hypot(data.places[row][0] - x, data.places[row][1] - y);
  const middle = centre(rows);
  // Not the farthest image, which may be a stray.
  const far = rows.slice().sort((a, b) => away(b, middle) - away(a, middle))[rows.length >> 2];
  let [a, b] = [centre([far]), middle];
  let halves = [rows, rows];
  for (let round = 0; round < 20; round++) {
    halves = [true, false].map((side) => rows.filter((r) => away(r, a) < away(r, b) === side));
    if (!halves[0].length) break;
    [a, b] = halves.map(centre);
  }
  return halves.sort((one, other) => one.length - other.length)[0];
}

/** @param {number} step */
export function stepCluster(step) {
  const at = view.clusters.findIndex((group) => group.key === view.keys[0]);
  const next = at < 0 ? 0 : Math.max(0, Math.min(at + step, view.clusters.length - 1));
  show([view.clusters[next].key]);
}

/** Gives the selection the label with this number key. @param {number} digit */
export function applyKey(digit) {
  const group = view.labels[digit - 1];
  if (!view.selection.size) moveCursor(0, 0);
  else if (group) applyLabel(group.title);
}

export function saveLabels() {
  /** @type {[string, string][]} */
  const pairs = data.ids.map((id, row) => [id, work.labels[row]]);
  const labelled = [...pairs, ...work.elsewhere].filter(([, label]) => label);
  const href = URL.createObjectURL(new Blob([writeTable(labelled)], { type: "text/csv" }));
  make("a", { href, download: "labels.csv" }).click();
  say(`Saved ${counted(labelled.length, "label")} as labels.csv, among your downloads.`);
}

/** Adds a file's labels to the work. Where they differ, the file's win. @param {File} file */
export async function loadLabels(file) {
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer());
    const rowOf = new Map(data.ids.map((id, row) => [id.normalize("NFC").trim(), row]));
    const [labels, elsewhere, spell] = [work.labels.slice(), new Map(work.elsewhere), speller()];
    let [here, away] = [0, 0];
    for (const [id, typed] of readTable(text)) {
      const [row, label] = [rowOf.get(id.normalize("NFC")), spell(typed)];
      if (!id || !label) continue;
      if (row === undefined) elsewhere.set(id, label);
      else labels[row] = label;
      [here, away] = row === undefined ? [here, away + 1] : [here + 1, away];
    }
    if (!here) throw new Error(`it labels none of these images, whose ids are like ${data.ids[0]}`);
    change({ labels, elsewhere: [...elsewhere] });
    const rest = away ? ` ${away} more are of images not shown here, and will be saved too.` : "";
    say(`Loaded ${counted(here, "label")} from ${file.name}.${rest}`);
    refresh();
  } catch (error) {
    const unreadable = error instanceof TypeError || !(error instanceof Error);
    say(`${file.name} was not loaded: ${unreadable ? "save it as CSV UTF-8" : error.message}.`);
  }
}
