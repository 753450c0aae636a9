// Sends the user's changes to the server in order, and asks it for everyone else's.
//
// A change waits in an outbox, which the browser stores, until the server has it on disk. Its key
// makes it safe to send again, so any tab may send what another has left.

import { byId, counted, say, write } from "../dom.js";
import { refresh, relist, showNews, view } from "../view.js";
import { work } from "../work.js";
import { foresee, saved, takeNews } from "./mirror.js";
import { fetchFit } from "./predictions.js";
import { ask, link, project, Refusal, withStorage } from "./requests.js";

/**
 * @typedef {object} State
 * @property {boolean} isOutdated Whether the folder has been clustered again.
 * @property {import("./mirror.js").News} [news]
 * @property {string} trouble Why `labels.csv` is not current, or "".
 * @property {string} fit The version that the latest predictions follow.
 */

/**
 * @typedef {object} Parcel
 * @property {string} key
 * @property {string} body The request, as `application/actions.py` takes it.
 * @property {import("../work.js").Action} [action] What to show of it meanwhile, if that is known.
 * @property {string[]} [numberKeys]
 * @property {string} [undoes] The key of the change that it takes back.
 */

/** Milliseconds between questions to the server: when idle, and when predictions are awaited. */
const SLOW_POLL = 1000;
const QUICK_POLL = 150;
const OUTBOX = `tf-equivariant outbox ${project} `;

/** @type {Parcel[]} */
const outbox = storedParcels();
/** The keys of this tab's changes. @type {Set<string>} */
const ownKeys = new Set();
/** Why the last exchange failed, or "". */
let failure = "";
let isFileCurrent = true;
let [fitVersion, lastSent] = ["", 0];
let [isExchanging, nextExchange] = [false, 0];

export const listeners = {
  /** Hears of a change that the server has refused for good. */
  refused: (/** @type {string} */ _key) => {},
};

export const isFitting = () => outbox.length > 0 || fitVersion !== saved.version;

/** @param {number} bytes */
const randomHex = (bytes) =>
  Array.from(crypto.getRandomValues(new Uint8Array(bytes)), (x) =>
    (x + 256).toString(16).slice(1),
  ).join("");
const TAB_KEY = randomHex(3);
/** The server tells this tab's changes from others' by how their keys start. */
export const newKey = () => TAB_KEY + randomHex(5);

/**
 * Queues a request, and shows its effect at once if that is known.
 * @param {Record<string, unknown> & {key: string}} request @param {Partial<Parcel>} shown
 */
export function send(request, shown = {}) {
  const parcel = { key: request.key, body: JSON.stringify(request), ...shown };
  outbox.push(parcel);
  ownKeys.add(parcel.key);
  lastSent = Math.max(Date.now(), lastSent + 1);
  withStorage((storage) => storage.setItem(`${OUTBOX}${lastSent} ${parcel.key}`, parcel.body));
  // The request goes first, so that the server works while the page is drawn.
  connect();
  showOutbox();
  say(failure && `That ${parcel.undoes ? "undo" : "change"} waits for the server.`);
}

/**
 * Returns the keys of the changes that an undo, itself still in force, has taken back.
 * @param {{key: string, undoes?: string}[]} changes The oldest first.
 */
export function undoneKeys(changes) {
  const undone = new Set();
  for (const { key, undoes } of changes.toReversed()) if (!undone.has(key)) undone.add(undoes);
  return undone;
}

/** Makes an exchange now, unless one is under way, and then keeps the page and the server in step. */
export async function connect() {
  if (isExchanging) return;
  isExchanging = true;
  clearTimeout(nextExchange);
  await exchange();
  isExchanging = false;
  const pause = failure || !isFitting() ? SLOW_POLL : QUICK_POLL;
  nextExchange = setTimeout(connect, outbox.length && !failure ? 0 : pause);
}

/** Sends the first change in the outbox, or asks for news. One is under way at a time. */
async function exchange() {
  const [parcel, since] = [outbox[0], { since: saved.version }];
  try {
    const answer = parcel
      ? await ask("changes", since, parcel.body)
      : { state: await ask("state", since) };
    if (parcel) discard(parcel);
    if (failure) link.recoveries++;
    const hasRecovered = failure !== "";
    failure = "";
    if (parcel) say(answer.outcome);
    take(answer.state, parcel, hasRecovered);
  } catch (error) {
    if (error instanceof Refusal && parcel && [400, 413, 500].includes(error.status)) {
      discard(parcel);
      listeners.refused(parcel.key);
      showOutbox();
      relist();
      say(`That was not done: ${error.message}.`);
    } else if (error instanceof Refusal && error.status !== 403) failure = `${error.message}.`;
    else if (error instanceof Refusal)
      failure = "the server has a new address. Open that in this browser.";
    else
      failure = `no server answers on port ${location.port}. Start it again, and open the address that it prints.`;
  }
  paintSaving();
}

/** @param {State} state @param {Parcel | undefined} parcel @param {boolean} hasRecovered */
function take({ isOutdated, news, trouble, fit }, parcel, hasRecovered) {
  byId("outdated", HTMLElement).hidden = !isOutdated;
  for (const part of document.querySelectorAll("nav, main, aside")) {
    part.toggleAttribute("inert", isOutdated);
  }
  byId("trouble", HTMLElement).hidden = !trouble;
  write(byId("troubleText", HTMLElement), trouble);
  isFileCurrent = !trouble;
  if (isOutdated) return;
  if (news) {
    takeNews(news);
    const fromFile = news.changes.findLast((x) => x.isFromFile);
    // An old change is news only if nothing has followed it.
    if (fromFile && (!news.isWhole || fromFile === news.changes.at(-1))) {
      byId("merged", HTMLElement).hidden = false;
      write(byId("mergedText", HTMLElement), fromFile.text);
    }
  }
  const before = [work.labels, work.sources, work.clusters, work.rejected];
  if (news || parcel) showOutbox();
  const after = [work.labels, work.sources, work.clusters, work.rejected];
  // A label that the server has only confirmed is on show already, but not yet in the history.
  const isDrawn =
    after.every((x, at) => x === before[at]) && !document.querySelector("dialog[open]");
  if (!isStarted()) return;
  // The effect of an undo or of a loaded file is known only now.
  if (parcel && !parcel.action && ownKeys.has(parcel.key)) relist([...view.selection]);
  else if ((news || parcel) && !isDrawn) showNews();
  else if (hasRecovered) refresh();
  if (fit && fit !== fitVersion) {
    fetchFit((version) => {
      fitVersion = version;
      showNews();
      paintSaving();
    });
  }
}

const isStarted = () => document.body.ariaBusy === "false";

function showOutbox() {
  const numberKeys = outbox.findLast((parcel) => parcel.numberKeys)?.numberKeys;
  const undone = undoneKeys(outbox);
  const standing = outbox.filter(({ key }) => !undone.has(key));
  foresee(
    standing.flatMap(({ action }) => action ?? []),
    numberKeys,
  );
  paintSaving();
}

function paintSaving() {
  const waiting = outbox.length
    ? ` ${counted(outbox.length, "change")} will be saved then. Download makes a copy meanwhile.`
    : " All your changes so far are saved.";
  byId("unsaved", HTMLElement).hidden = !failure;
  write(byId("unsaved", HTMLElement), `Cannot save: ${failure}${waiting}`);
  const state = outbox.length
    ? failure
      ? "Not saved"
      : "Saving…"
    : isFileCurrent
      ? "Saved"
      : "Saved in the history";
  write(byId("saving", HTMLElement), state);
  document.body.dataset.fitting = String(isFitting());
}

/** @param {Parcel} parcel */
function discard(parcel) {
  outbox.splice(outbox.indexOf(parcel), 1);
  withStorage((storage) => {
    const stored = Object.keys(storage).find((x) => x.startsWith(OUTBOX) && x.endsWith(parcel.key));
    if (stored) storage.removeItem(stored);
  });
}

/** Returns what earlier visits could not send, the oldest first. @returns {Parcel[]} */
function storedParcels() {
  const read = (/** @type {Storage} */ storage) =>
    Object.keys(storage)
      .filter((name) => name.startsWith(OUTBOX))
      .sort()
      .map((name) => ({ key: name.split(" ").at(-1) ?? "", body: storage.getItem(name) ?? "" }));
  return withStorage(read) ?? [];
}

window.onbeforeunload = (event) => {
  if (outbox.length) event.preventDefault();
};
