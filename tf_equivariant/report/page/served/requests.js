// Requests to the server, and what the browser keeps so that a restart of either loses nothing.

import { data } from "../data.js";

/** What `project.py` adds to the page's data: the keys of the clustering and of the folder. */
export const { edition, project } = /** @type {{edition: string, project: string}} */ (
  /** @type {unknown} */ (data)
);

/** Milliseconds. A request that takes longer is given up, and a change is then sent again. */
const TIMEOUT = 60_000;
const TOKEN_KEY = `tf-equivariant token ${project}`;

export const link = {
  token: new URLSearchParams(location.search).get("token") ?? "",
  /** How often the connection has come back. Pictures that failed meanwhile are asked for again. */
  recoveries: 0,
};

/** An answer that is not a success. */
export class Refusal extends Error {
  /** @param {number} status @param {string} text */
  constructor(status, text) {
    super(text);
    this.status = status;
  }
}

/** @param {string} path @param {Record<string, string>} more */
export const addressFor = (path, more = {}) =>
  `${path}?${new URLSearchParams({ ...more, edition, token: link.token })}`;

/**
 * Returns the server's JSON. With a `body`, the request is a POST.
 * @param {string} path @param {Record<string, string>} more @param {string} [body]
 */
export async function ask(path, more = {}, body = undefined) {
  const options = { method: body ? "POST" : "GET", body, signal: AbortSignal.timeout(TIMEOUT) };
  const response = await fetch(addressFor(path, more), options);
  if (!response.ok) throw new Refusal(response.status, await response.text());
  return response.json();
}

/**
 * Uses the browser's storage, which may be full or turned off. The page works without it.
 * @template T
 * @param {(storage: Storage) => T} use
 */
export function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return undefined;
  }
}

// A restarted server has a new token. The tab that it opens hands that to those still open.
withStorage((storage) => storage.setItem(TOKEN_KEY, link.token));
window.addEventListener("storage", ({ key, newValue }) => {
  if (key !== TOKEN_KEY || !newValue) return;
  link.token = newValue;
  history.replaceState(null, "", `?${new URLSearchParams({ token: newValue })}`);
});
