// The groups of images that can be opened: queues, clusters, labels and predicted classes.

import { data, isSample, remembered } from "./data.js";
import { backend, labelCounts, predictionOf, tally, work } from "./work.js";

/**
 * @typedef {object} Group
 * @property {string} key
 * @property {string} title
 * @property {number} size Its images in the whole set.
 * @property {() => number[]} rows
 * @property {number} [cluster]
 * @property {number} [labelled] How many of a cluster's rows have a label.
 * @property {string} [name] Its class; or for a cluster, the label that most of its rows have.
 */

/** The share of the set that counts as most novel, unless there are more outliers than that. */
const NOVEL_SHARE = 0.05;
/** The labels that must agree before a cluster's title guesses at its class. */
const FEWEST_VOTES = 3;

/** The images inside the last lasso, and the last neighbours that were opened. */
export const found = {
  lasso: /** @type {number[]} */ ([]),
  neighbours: /** @type {number[]} */ ([]),
};

const novelRows = data.order.slice().sort((a, b) => data.novelty[b] - data.novelty[a]);
novelRows.length = Math.max(
  Math.ceil(NOVEL_SHARE * novelRows.length),
  data.novelty.filter((score) => score > 1).length,
);

/** Each cluster's rows, in the order of the clusters' numbers. */
export const clusterRows = remembered(
  () => [work.clusters],
  () => {
    /** @type {Map<number, number[]>} */
    const members = new Map();
    for (const row of data.order) {
      const rows = members.get(work.clusters[row]);
      if (rows) rows.push(row);
      else members.set(work.clusters[row], [row]);
    }
    return new Map([...members].sort(([a], [b]) => a - b));
  },
);

/** Whether no image has been moved into or out of a cluster. @param {number} cluster */
export const isUnmoved = (cluster) => !movedClusters().has(cluster);

const movedClusters = remembered(
  () => [work.clusters],
  () => {
    const moved = data.order.filter((row) => work.clusters[row] !== data.clusters[row]);
    return new Set(moved.flatMap((row) => [work.clusters[row], data.clusters[row]]));
  },
);

/** @type {() => Group[]} */
export const clusterGroups = remembered(
  () => [work.clusters, work.labels],
  () =>
    [...clusterRows()].map(([cluster, rows]) => {
      const counts = [...tally(rows.map((row) => work.labels[row]))].sort((a, b) => b[1] - a[1]);
      const labelled = counts.reduce((sum, [, count]) => sum + count, 0);
      const [label, votes] = counts[0] ?? ["", 0];
      const name = 2 * votes > rows.length ? label : undefined;
      const guess = 2 * votes > labelled && votes >= FEWEST_VOTES ? `${label}?` : undefined;
      const title = name ?? data.names[cluster] ?? guess ?? `Cluster ${cluster}`;
      const size = isSample && isUnmoved(cluster) ? data.sizes[cluster] : rows.length;
      return { key: `cluster ${cluster}`, title, size, rows: () => rows, cluster, labelled, name };
    }),
);

/** Those with number keys come first. @returns {Group[]} */
export function labelGroups() {
  const names = new Set([...work.numberKeys, ...[...labelCounts().keys()].sort()]);
  return [...names].flatMap((name) => {
    const size = labelCounts().get(name);
    const rows = () => data.order.filter((row) => work.labels[row] === name);
    return size ? [{ key: `label ${name}`, title: name, size, rows, name }] : [];
  });
}

const predictedCounts = remembered(
  () => [work.fit, work.labels, work.rejected],
  () => {
    // Counting by number is several times as quick as calling `predictionOf` for every row.
    const { classes = [], predicted = [] } = work.fit ?? {};
    const counts = new Int32Array(classes.length);
    for (let row = 0; row < predicted.length; row++) {
      if (predicted[row] >= 0 && !work.labels[row]) counts[predicted[row]]++;
    }
    const barred = (/** @type {string} */ name, /** @type {number} */ at) =>
      [...(work.rejected.get(name) ?? [])].filter(
        (row) => predicted[row] === at && !work.labels[row],
      );
    return new Map(classes.map((name, at) => [name, counts[at] - barred(name, at).length]));
  },
);

/** Returns a class's predicted members, the surest first. @param {string} name @returns {Group} */
export function predictedGroup(name) {
  const sureness = (/** @type {number} */ row) => work.fit?.confidence[row] ?? 0;
  const rows = () =>
    data.order
      .filter((row) => predictionOf(row) === name)
      .sort((a, b) => sureness(b) - sureness(a));
  const size = predictedCounts().get(name) ?? 0;
  return { key: `predicted ${name}`, title: `Predicted: ${name}`, size, rows, name };
}

/** @returns {Group[]} */
export function queueGroups() {
  const total = data.sizes.reduce((sum, size) => sum + size);
  const labelled = [...labelCounts().values()].reduce((sum, count) => sum + count, 0);
  const unlabelled = (/** @type {number[]} */ rows) => rows.filter((row) => !work.labels[row]);
  /** @type {(key: string, title: string, rows: number[]) => Group} */
  const listed = (key, title, rows) => ({ key, title, size: rows.length, rows: () => rows });
  const disputed = (work.fit?.disputed ?? []).filter(
    (row) =>
      work.sources[row] !== "checked" &&
      ![work.fit?.classes[work.fit.predicted[row]], ""].includes(work.labels[row]),
  );
  return [
    { ...listed("all", "All images", data.order), size: total },
    listed("suggested", "Suggested", unlabelled(work.suggested)),
    ...(backend.isFitting ? [listed("mistakes", "Likely mistakes", disputed)] : []),
    listed("novel", "Most novel", unlabelled(novelRows)),
    {
      key: "unlabelled",
      title: "Unlabelled",
      size: total - labelled,
      rows: () => unlabelled(data.order),
    },
    ...(found.lasso.length ? [listed("lasso", "Lasso", found.lasso)] : []),
    ...(found.neighbours.length ? [listed("neighbours", "Neighbours", found.neighbours)] : []),
  ];
}

/** Returns every group, by its key. */
export function everyGroup() {
  const labels = labelGroups();
  const predicted = backend.isFitting ? labels.map(({ title }) => predictedGroup(title)) : [];
  const groups = [...queueGroups(), ...clusterGroups(), ...labels, ...predicted];
  return new Map(groups.map((group) => [group.key, group]));
}
