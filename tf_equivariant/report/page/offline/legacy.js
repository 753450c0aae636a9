// Recovers labels from the first storage format, which `label_migration.py` describes.
// Its keys are only ever read, so a page that uses them goes on working.

import { givenLabels, report } from "./data.js";
import { signatureOf } from "./identity.js";
import { decisions, mergeDecision, parseStored, store, storedTexts } from "./store.js";

/** @typedef {{names: string[], rows: number[], elsewhere: [string, string][]}} Stored */
/** @typedef {{ids: string[], given: Map<string, string>, sameImages: boolean}} OldPage */

/**
 * Labels by id that may be of these images, but are not known to be.
 * @type {Map<string, string>[]}
 */
export const unconfirmed = [];

/** Merges the labels that are known to be of this data set; returns whether any were new. */
export async function recoverLegacyLabels() {
  const claimed = new Set([...store.others.values()].flatMap((record) => record.recovered));
  let anyNew = false;
  for (const { key, text } of storedTexts("tf-equivariant ")) {
    /** @type {Stored | null} */
    const stored = /^\S+ [0-9a-f]{16}$/.test(key) ? parseStored(text) : null;
    if (!stored?.rows) continue;
    const page = await storingPage(key, stored.rows.length);
    if (!page) continue;
    const labels = new Map(stored.elsewhere);
    for (const [row, id] of page.ids.entries()) labels.set(id, stored.names[stored.rows[row]]);
    // Without a path, two data sets with the same ids shared a key.
    if (!page.sameImages || (claimed.has(key) && !store.recovered.has(key))) {
      unconfirmed.push(labels);
      continue;
    }
    store.recovered.add(key);
    // The format has no times. These precede every real one, and a page that was given more
    // labels, or that was still on disk, is taken as the later.
    const time = page.given.size + report.legacy.pages.findIndex((each) => each.key === key) + 2;
    for (const [id, label] of labels) {
      const given = page.given.get(id) ?? "";
      if (label === given) continue;
      const [known, signature] = [decisions.get(id), signatureOf(id)];
      const earlier = given ? [given] : [];
      const history = { time, saved: 0, earlier, source: "file", replaced: "" };
      mergeDecision({ id, signature, label, ...history });
      anyNew ||= decisions.get(id) !== known;
    }
  }
  return anyNew;
}

/**
 * Finds the page that stored `count` labels under this key.
 * @param {string} key @param {number} count
 * @returns {Promise<OldPage | null>}
 */
async function storingPage(key, count) {
  const known = [...report.legacy.pages, ...report.legacy.guesses].find((page) => page.key === key);
  if (known) return { ...known, given: new Map(known.given) };
  if (report.notShown) return null;
  // Images may have been added since. The key is a hash, so it confirms a correct guess.
  const oldest = new Set(report.legacy.oldestFirst.slice(0, count));
  for (const ids of [report.ids.slice(0, count), report.ids.filter((_, row) => oldest.has(row))]) {
    for (const labels of [new Map(), givenLabels]) {
      const column = ids.map((id) => labels.get(id) ?? "");
      if (ids.length === count && key === (await legacyKey(ids, column))) {
        return { ids, given: labels, sameImages: true };
      }
    }
  }
  return count === report.ids.length
    ? { ids: report.ids, given: new Map(), sameImages: false }
    : null;
}

/** Computes `storage_key` of `images.py`. @param {string[]} ids @param {string[]} labels */
async function legacyKey(ids, labels) {
  // Browsers withhold `crypto.subtle` from a page that is served over plain HTTP.
  if (!isSecureContext) return null;
  /** @type {(texts: string[]) => string} */
  const list = (texts) => `[${texts.map((text) => JSON.stringify(text)).join(", ")}]`;
  /** @type {(value: number, digits: number) => string} */
  const hex = (value, digits) => value.toString(16).padStart(digits, "0");
  const json = `[${JSON.stringify(report.legacy.source)}, ${list(ids)}, ${list(labels)}]`;
  const ascii = json.replace(/[^ -~]/g, (letter) => `\\u${hex(letter.charCodeAt(0), 4)}`);
  const digest = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(ascii));
  return `tf-equivariant ${Array.from(new Uint8Array(digest, 0, 8), (x) => hex(x, 2)).join("")}`;
}
