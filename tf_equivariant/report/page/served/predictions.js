// Fetches the classifier's predictions, which `application/predictions.py` keeps current.

import { bytesOf } from "../data.js";
import { work } from "../work.js";
import { ask } from "./requests.js";

/**
 * @typedef {Omit<import("../work.js").Fit, "predicted" | "confidence">
 *   & {key: string, predicted: string, confidence: string, suggested: number[]}} Fit
 * The arrays of every row are in base 64.
 */

let isFetching = false;

/** Puts the latest in `work`, without delaying any label. @param {(version: string) => void} then */
export async function fetchFit(then) {
  if (isFetching) return;
  isFetching = true;
  // After a failure, the next exchange with the server asks again, or reports it.
  /** @type {Fit | null} */
  const fit = await ask("predictions").catch(() => null);
  isFetching = false;
  if (!fit?.key) return;
  const predicted = new Int32Array(bytesOf(fit.predicted).buffer);
  work.fit = { ...fit, predicted, confidence: new Float32Array(bytesOf(fit.confidence).buffer) };
  work.suggested = fit.suggested;
  then(fit.key);
}
