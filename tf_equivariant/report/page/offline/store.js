// The browser's copy of the user's labels: one record for each data set.
//
// A record is found by its images' signatures, so it outlives a new clustering, a new model,
// added images and a move. Each label has a time, so tabs merge their work label by label.

import { isSameImage, signatureOf, witnessIds } from "./identity.js";

/**
 * @typedef {object} Decision The user's latest decision on one image's label.
 * @property {string} id
 * @property {string} signature The image's signature, or "" if it was not shown.
 * @property {string} label "" if the label was removed.
 * @property {number} time When it was decided, in milliseconds since 1970.
 * @property {number} saved When it was first known to be in a label file, or 0.
 * @property {string[]} earlier Labels that it supersedes, which older files may hold.
 * @property {string} source How it was given, as in `work.sources`.
 * @property {string} replaced A label that a file overruled, until the user has reviewed that.
 */

/**
 * @typedef {object} LabelRecord
 * @property {{id: string, signature: string}[]} witnesses A sample that identifies the data set.
 * @property {Decision[]} decisions
 * @property {string[]} numberKeys The labels of the keys 1 to 9.
 * @property {string[]} recovered The keys in the first storage format that were read into it.
 */

const PREFIX = "tf-equivariant labels ";

/** The decisions on this data set's images, by id. @type {Map<string, Decision>} */
export const decisions = new Map();

export const store = {
  numberKeys: /** @type {string[]} */ ([]),
  recovered: /** @type {Set<string>} */ (new Set()),
  /** The records of other data sets, by key. */
  others: /** @type {Map<string, LabelRecord>} */ (new Map()),
  /** Decisions in this record whose ids now stand for other images, which may yet come back. */
  displaced: /** @type {Map<string, Decision>} */ (new Map()),
  /** Whether the browser refused the last reading or writing. */
  failed: false,
};

/** Signatures by id, from this page and from earlier ones. */
const witnesses = new Map(witnessIds.map((id) => [id, signatureOf(id)]));
let recordKey = "";
/** Each record's text when it was last read, so that it is not parsed again. */
const lastRead = new Map();

/** Returns the stored texts whose keys have this prefix. @param {string} prefix */
export function storedTexts(prefix) {
  try {
    return Object.keys(localStorage)
      .filter((key) => key.startsWith(prefix))
      .sort()
      .map((key) => ({ key, text: localStorage.getItem(key) ?? "" }));
  } catch {
    store.failed = true;
    return [];
  }
}

/** Writes a text, or with null removes it. @param {string} key @param {string | null} text */
export function storeText(key, text) {
  try {
    if (text === null) localStorage.removeItem(key);
    else localStorage.setItem(key, text);
  } catch {
    store.failed = true;
  }
}

/** Returns null for damaged text, which is left as it is. @param {string} text */
export function parseStored(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

/** Loads what earlier visits and other tabs have stored. */
export function readRecords() {
  for (const { key, text } of storedTexts(PREFIX)) {
    if (lastRead.get(key) === text) continue;
    lastRead.set(key, text);
    const record = unpack(text);
    if (!record) continue;
    if (key !== recordKey && !isOfThisDataSet(record)) {
      store.others.set(key, record);
      continue;
    }
    recordKey ||= key;
    store.others.delete(key);
    if (key === recordKey) store.numberKeys = record.numberKeys;
    for (const each of record.witnesses) witnesses.set(each.id, fullestSignature(each));
    for (const each of record.recovered) store.recovered.add(each);
    for (const decision of record.decisions) mergeDecision(decision);
  }
}

/** Keeps a decision, unless there is a later one for its image. @param {Decision} decision */
export function mergeDecision(decision) {
  const { id, signature, time } = decision;
  const displaced = isSameImage(decision) === false;
  const [kept, key] = displaced ? [store.displaced, `${signature} ${id}`] : [decisions, id];
  if (time <= (kept.get(key)?.time ?? -1)) return;
  kept.set(key, displaced ? decision : { ...decision, signature: fullestSignature(decision) });
}

/**
 * Returns this page's signature of an image, unless the stored one has more checksums, as it does
 * when this page's images were not found.
 * @param {{id: string, signature: string}} image
 */
export function fullestSignature({ id, signature }) {
  return signature.length > signatureOf(id).length ? signature : signatureOf(id);
}

/** Stores the decisions, merged with any that another tab has stored meanwhile. */
export function writeRecord() {
  const numberKeys = store.numberKeys;
  store.failed = false;
  readRecords();
  store.numberKeys = numberKeys;
  recordKey ||= PREFIX + crypto.getRandomValues(new Uint32Array(2)).join("-");
  const text = pack({
    witnesses: Array.from(witnesses, ([id, signature]) => ({ id, signature })),
    decisions: [...decisions.values(), ...store.displaced.values()],
    numberKeys,
    recovered: [...store.recovered],
  });
  storeText(recordKey, text);
  if (!store.failed) lastRead.set(recordKey, text);
}

/** Whether most ids that it shares with this page are the same images. @param {LabelRecord} record */
function isOfThisDataSet(record) {
  const verdicts = [...record.witnesses, ...record.decisions].map(isSameImage);
  const same = verdicts.filter((verdict) => verdict === true).length;
  return same > verdicts.filter((verdict) => verdict === false).length;
}

/**
 * Stores what decisions have in common once, since all local pages share a few megabytes.
 * @param {LabelRecord} record
 */
function pack(record) {
  const groups = new Map();
  for (const { id, signature, ...common } of record.decisions) {
    const key = JSON.stringify(common);
    if (!groups.has(key)) groups.set(key, { common, ids: [], signatures: [] });
    groups.get(key).ids.push(id);
    groups.get(key).signatures.push(signature);
  }
  return JSON.stringify({ ...record, decisions: undefined, groups: [...groups.values()] });
}

/** @param {string} text @returns {LabelRecord | null} */
function unpack(text) {
  const record = parseStored(text);
  /** @type {{common: Decision, ids: string[], signatures: string[]}[] | undefined} */
  const groups = record?.groups;
  if (!groups) return null;
  const unpacked = groups.flatMap(({ common, ids, signatures }) =>
    ids.map((id, at) => ({ ...common, id, signature: signatures[at] })),
  );
  return { ...record, decisions: unpacked };
}
