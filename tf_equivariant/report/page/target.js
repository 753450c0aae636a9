// Which images a label will go to. The page says so beforehand from the same functions.

import { counted, figure } from "./dom.js";
import { isOpen, pageOf, view } from "./view.js";
import { cleanLabel, replacedLabels, takesClusterName, usualSpelling } from "./work.js";

/** The names of the open clusters. */
export const clusterNames = () => view.shown.flatMap((group) => group.name ?? []);

/**
 * Returns the selection. With none, a cluster's name goes to its unlabelled images, and to those
 * that have only its earlier name. Other groups hold images of every kind, and take no name.
 */
export function targetRows() {
  if (view.selection.size) return [...view.selection];
  if (!isOpen("cluster")) return [];
  const names = clusterNames();
  return view.rows.filter((row) => takesClusterName(row, names));
}

/**
 * Returns the text of the button that applies what is typed, which is "" if it would do nothing,
 * and a sentence about it.
 * @param {string} typed @returns {[string, string]}
 */
export function describeTarget(typed) {
  const [rows, { name = "", size }] = [targetRows(), view.shown[0]];
  const images = counted(rows.length, "image");
  if (!view.selection.size && isOpen("label")) {
    return [
      "Rename",
      `Renames “${name}” on all ${counted(size, "image")}, unless you select some.`,
    ];
  }
  if (!rows.length) {
    const hint = isOpen("predicted")
      ? "The surest come first. Shift-click the last right one to select down to it."
      : "Select the images to label.";
    return ["", hint];
  }
  const onPage = new Set(pageOf());
  const hidden = rows.filter((row) => !onPage.has(row)).length;
  const elsewhere = hidden ? `, ${figure(hidden)} of them on other pages` : "";
  if (!typed.trim() && isOpen("predicted")) {
    return [
      `Accept ${images}`,
      `Accepts ${images} as “${name}”${elsewhere}; or type another label.`,
    ];
  }
  if (!typed.trim() && isOpen("mistakes")) {
    return [
      `Confirm ${counted(rows.length, "label")}`,
      "Confirm the label, or type the right one.",
    ];
  }
  const replaced = replacedLabels(rows, usualSpelling(cleanLabel(typed)));
  const kept = view.selection.size ? 0 : view.rows.length - rows.length;
  const whose = view.selection.size ? "that you selected" : "in this list";
  const sentence = `The label goes to ${images} ${whose}${elsewhere}`;
  const others = kept ? ` The other ${figure(kept)} keep theirs.` : "";
  return [`Label ${images}`, `${sentence}${replaced && `, replacing ${replaced}`}.${others}`];
}
