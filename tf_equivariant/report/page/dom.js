// Users' text reaches the page through `textContent` alone, so it is never markup.

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} kind
 */
export function byId(id, kind) {
  const found = document.getElementById(id);
  if (!(found instanceof kind)) throw new Error(`the page has no ${kind.name} called ${id}`);
  return found;
}

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {Partial<HTMLElementTagNameMap[K]>} properties
 * @param {Node[]} children
 */
export function make(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** @param {HTMLCanvasElement} canvas */
export function penOf(canvas) {
  const pen = canvas.getContext("2d");
  if (!pen) throw new Error("this browser cannot draw");
  return pen;
}

/** @param {string} text */
export function say(text) {
  byId("status", HTMLElement).textContent = text;
}

export const figure = new Intl.NumberFormat("en").format;

/** @param {number} count @param {string} noun */
export const counted = (count, noun) => `${figure(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @param {number} share */
export const percent = (share) => `${Math.round(100 * share)}%`;

/** Writes only a text that differs, so that a click on it is not lost. */
export function write(/** @type {Node} */ node, /** @type {string} */ text) {
  if (node.textContent !== text) node.textContent = text;
}

/**
 * Returns a function that gives `parent` a child for each key, and returns the children.
 * A key keeps its element, so pictures do not flicker, and a click in progress is not lost.
 * @template {HTMLElement} T
 * @param {HTMLElement} parent @param {(key: string) => T} create
 */
export function keyedChildren(parent, create) {
  /** @type {Map<string, T>} */
  let made = new Map();
  return (/** @type {string[]} */ keys) => {
    made = new Map(keys.map((key) => [key, made.get(key) ?? create(key)]));
    const children = [...made.values()];
    const isSame = children.every((child, at) => parent.children[at] === child);
    if (!isSame || parent.children.length > children.length) parent.replaceChildren(...children);
    return children;
  };
}
