// Recognises this report's images by their checksums. `images.py` computes them.

import { bytesOf } from "../data.js";
import { givenLabels, report } from "./data.js";

/** A data set's labels are stored with this many signatures, by which later reports recognise it. */
const WITNESSES = 64;
const CRC32_POLYNOMIAL = 0xedb88320;
const MIXER = 0x9e3779b1;

export const rowOfId = new Map(report.ids.map((id, row) => [id, row]));
const notShown = new Set(new Uint32Array(bytesOf(report.notShown).buffer));

/** Returns an id as a table spells it. @param {string} id */
export const plainId = (id) => id.normalize("NFC").trim();

/** Whether the data set has this image, in the sample or outside it. @param {string} id */
export const inDataSet = (id) =>
  rowOfId.has(id) || givenLabels.has(id) || notShown.has(idChecksum(id));

/** Returns "" for an image that is not shown. @param {string} id */
export const signatureOf = (id) => report.signatures[rowOfId.get(id) ?? -1] ?? "";

/** The shown ids that `render.py` is most likely to put in a later sample too. */
export const witnessIds = report.ids
  .map((id) => ({ id, checksum: idChecksum(id) }))
  .sort((a, b) => b.checksum - a.checksum)
  .slice(0, WITNESSES)
  .map(({ id }) => id);

/**
 * Whether the image with this signature is the one that has its id here; or null if unknown.
 * @param {{id: string, signature: string}} image
 */
export function isSameImage({ id, signature }) {
  const own = signatureOf(id);
  if (!own || !signature) return null;
  const [file, pixels, input] = own.split(".");
  const [otherFile, otherPixels, otherInput] = signature.split(".");
  if (file && file === otherFile) return true;
  return pixels && otherPixels ? pixels === otherPixels : input === otherInput;
}

/** Computes `id_checksums` of `images.py` for one id. @param {string} id */
function idChecksum(id) {
  const text = plainId(id);
  let crc = ~0;
  for (let at = 0; at < text.length; at++) {
    crc ^= text.charCodeAt(at);
    for (let bit = 0; bit < 16; bit++) crc = (crc >>> 1) ^ (crc & 1 ? CRC32_POLYNOMIAL : 0);
  }
  return Math.imul(~crc, MIXER) >>> 0;
}
