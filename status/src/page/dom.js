// Builds elements and formats numbers. Strings only ever become text nodes, so no label can be markup.

/**
 * Builds an element. `spec` is a tag with its classes, as in "div.card". A plain object among the children
 * holds attributes, and false, null and undefined are left out.
 * @param {string} spec @param {...*} children @returns {HTMLElement}
 */
export function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const child of children.flat(Infinity)) {
    if (child === false || child == null) continue;
    if (child.constructor !== Object) element.append(child);
    else for (const [name, value] of Object.entries(child)) set(element, name, value);
  }
  return element;
}

/**
 * Sets an attribute. A style goes through `cssText`, because the page's security policy refuses a style attribute.
 * @param {HTMLElement} element @param {string} name @param {string} value
 */
function set(element, name, value) {
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

/**
 * Makes `parent` hold `children`, changing only what differs, so that focus and selected text survive.
 * @param {Element} parent @param {Array<*>} children
 */
export function update(parent, children) {
  const wanted = children.flat(Infinity).filter((child) => child instanceof Node);
  wanted.forEach((next, at) => {
    const old = parent.childNodes[at];
    if (!old) parent.append(next);
    else if (old.isEqualNode(next)) return;
    else if (old.nodeType === Node.ELEMENT_NODE && old.cloneNode().isEqualNode(next.cloneNode())) {
      update(old, [...next.childNodes]);
    } else old.replaceWith(next);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

/**
 * Fetches a view from the JSON API. Resolves to null if the answer is 404.
 * @param {string} path @returns {Promise<*>}
 */
export async function get(path) {
  const response = await fetch(`api/v1/${path}`, { signal: AbortSignal.timeout(15000) });
  if (response.status === 404) return null;
  if (!response.ok) throw new Error(`status ${response.status}`);
  return response.json();
}

const NONE = "–";
/** @typedef {number | null | undefined} MaybeNumber */

/**
 * Formats a number, or gives a dash for a missing value.
 * @param {MaybeNumber} value @param {number} maxDecimals @param {number} minDecimals @returns {string}
 */
export const number = (value, maxDecimals = 0, minDecimals = 0) =>
  value?.toLocaleString("en", { maximumFractionDigits: maxDecimals, minimumFractionDigits: minDecimals }) ?? NONE;

/**
 * Formats a number with two decimals under 100, and with none from 100 on.
 * @param {MaybeNumber} value @returns {string}
 */
export const amount = (value) => (value < 100 ? number(value, 2, 2) : number(value));

/**
 * Formats a ratio as a whole percentage.
 * @param {MaybeNumber} ratio @returns {string}
 */
export const percent = (ratio) => (Number.isFinite(ratio) ? `${number(100 * ratio)}%` : NONE);

/**
 * Formats a cost after its currency symbol.
 * @param {MaybeNumber} cost @param {string} currency @returns {string}
 */
export const money = (cost, currency) => (cost == null ? NONE : currency + amount(cost));

/**
 * Formats a count with its noun, as in "1 GPU" or "2 GPUs".
 * @param {number} count @param {string} noun @returns {string}
 */
export const counted = (count, noun) => `${number(count, 1)} ${noun}${count === 1 ? "" : "s"}`;

/**
 * Formats a size in binary units.
 * @param {MaybeNumber} size @returns {string}
 */
export function bytes(size) {
  if (size == null) return NONE;
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, size)) / 10));
  return `${number(size / 1024 ** power, 1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/**
 * Formats a span of time in seconds, minutes, hours or days.
 * @param {number} seconds @returns {string}
 */
export function duration(seconds) {
  if (seconds < 120) return `${number(Math.max(0, seconds))} s`;
  if (seconds < 7200) return `${number(seconds / 60)} min`;
  return seconds < 172800 ? `${number(seconds / 3600)} h` : `${number(seconds / 86400)} days`;
}

/**
 * Shows a name that a sender chose, with its writing direction isolated. An empty name shows `otherwise`.
 * @param {string} text @param {string} otherwise @returns {HTMLElement}
 */
export const named = (text, otherwise = "(no tenant)") => (text ? h("bdi", text) : h("span.soft", otherwise));

/**
 * Builds a coloured dot, for a legend or a title.
 * @param {string} kind A class with a colour. @returns {HTMLElement}
 */
export const dot = (kind) => h(`i.dot.${kind}`);

/**
 * Builds a horizontal bar of coloured segments.
 * @param {Array<[string, MaybeNumber]>} parts Each segment's colour class, and its share of the width. @returns {HTMLElement}
 */
export function bar(parts) {
  const width = (share) => `width: ${(100 * Math.min(1, share || 0)).toFixed(1)}%`;
  return h("div.bar", parts.map(([kind, share]) => h(`i.${kind}`, { style: width(share) })));
}

/**
 * Builds a tile that shows one large value.
 * @param {*} title @param {string} value @param {*} note @returns {HTMLElement}
 */
export const tile = (title, value, note) =>
  h("div.card.tile", h("span.soft", title), h("b", value), h("span.soft.small", note));

/**
 * Builds a titled section of the page.
 * @param {*} title @param {*} note @param {...*} body @returns {HTMLElement}
 */
export const card = (title, note, ...body) =>
  h("section.card.stack.tight", h("div.row.wrap", h("h2", title), h("span.soft.small", note)), body);

const MAX_ROWS = 200;

/**
 * Builds a table of the first MAX_ROWS items. A heading that begins with ">" marks a column of numbers.
 * @template T @param {string[]} headings @param {T[]} items @param {(item: T) => Array<*>} cells
 * @returns {HTMLElement}
 */
export function table(headings, items, cells) {
  const cell = (tag) => (content, at) => h(headings[at].startsWith(">") ? `${tag}.number` : tag, content);
  const head = h("tr", headings.map((text) => text.replace(">", "")).map(cell("th")));
  const rows = items.slice(0, MAX_ROWS).map((item) => h("tr", cells(item).map(cell("td"))));
  const rest = items.length - MAX_ROWS;
  return h("div.scroll", h("table", h("thead", head), h("tbody", rows)),
    rest > 0 && h("p.soft.small", `${number(rest)} more are in the JSON.`));
}

/**
 * Builds the notice that a view shows until its processor is configured.
 * @param {string} title @param {string} why @param {string} config
 */
export const missing = (title, why, config) =>
  h("section.card.stack.missing", h("h2", title), h("p.soft", why), h("pre", config),
    h("p.soft.small", "gpupipe reloads its config when the file changes, and this view then fills in."));

/**
 * Builds the warning that the page lacks memory for the whole fleet, if `isPartial`.
 * @param {boolean} isPartial @returns {HTMLElement | false}
 */
export const shortOfMemory = (isPartial) =>
  isPartial && h("p.notice", "Part of the fleet is left off this page, which may take a sixteenth of memory_limit. Its metrics are not affected.");
