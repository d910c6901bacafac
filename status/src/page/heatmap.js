// Draws the heat map: a cell for each GPU and a row for each node. It uses a canvas, since a fleet has too many GPUs for elements.

/** @typedef {{uuid: string, node: string, index: string, model: string, state: string, activity: ?number,
 *   kernel: ?number, tenants: string[], alarm: ?string}} Gpu */
/** @typedef {{pitch: number, width: number, height: number, cells: {gpu: Gpu, x: number, y: number}[],
 *   labels: {text: string, x: number, y: number}[]}} Layout */

const MAX_ROW_CELLS = 8;
const LABEL_WIDTH = 78;
/** The pitch is the distance between cells, in pixels. It shrinks from MAX_PITCH towards MIN_PITCH until the map fits in HEIGHT. */
const MIN_PITCH = 4;
const MAX_PITCH = 46;
const HEIGHT = 540;

/**
 * Works out the position of every cell and node label, for a map that is `width` pixels wide.
 * @param {Gpu[]} gpus In order of node. @param {number} width @returns {Layout}
 */
export function arrange(gpus, width) {
  // A node with more GPUs than fit across takes several rows.
  const rows = [];
  for (const gpu of gpus) {
    const last = rows.at(-1);
    if (last?.[0].node === gpu.node && last.length < MAX_ROW_CELLS) last.push(gpu);
    else rows.push([gpu]);
  }
  const across = rows.reduce((most, row) => Math.max(most, row.length), 1);
  for (let pitch = MAX_PITCH; ; pitch--) {
    const label = pitch >= 16 ? LABEL_WIDTH : 0;
    const gap = Math.ceil(pitch / 2);
    const block = label + across * pitch + gap;
    const columns = Math.floor((width + gap) / block);
    const down = Math.ceil(rows.length / Math.max(1, columns));
    if (pitch > MIN_PITCH && (columns === 0 || down * pitch > HEIGHT)) continue;
    const place = (at) => ({ x: Math.floor(at / down) * block, y: (at % down) * pitch });
    const cells = rows.flatMap((row, at) =>
      row.map((gpu, nth) => ({ gpu, x: place(at).x + label + nth * pitch, y: place(at).y })));
    const labels = label ? rows.map((row, at) => ({ text: row[0].node, ...place(at) })) : [];
    return { pitch, width, height: down * pitch, cells, labels };
  }
}

/**
 * The GPU whose cell is at a position on the canvas.
 * @param {Layout} layout @param {number} x @param {number} y @returns {Gpu | undefined}
 */
export const gpuAt = ({ cells, pitch }, x, y) =>
  cells.find((cell) => x >= cell.x && x < cell.x + pitch && y >= cell.y && y < cell.y + pitch)?.gpu;

/**
 * Reads the theme's colours from the style sheet, and mixes the 21 shades of a working GPU.
 * @returns {Record<string, string> & {scale: string[]}}
 */
function palette() {
  const style = getComputedStyle(document.documentElement);
  const names = ["working", "faint", "idle", "looks_busy", "free", "unknown", "down", "text", "soft", "card"];
  const colours = Object.fromEntries(names.map((name) => [name, style.getPropertyValue(`--${name}`).trim()]));
  const channel = (name, at) => parseInt(colours[name].slice(at, at + 2), 16);
  const mix = (share) => [1, 3, 5].map((at) => channel("faint", at) * (1 - share) + channel("working", at) * share);
  return { ...colours, scale: Array.from({ length: 21 }, (_, step) => `rgb(${mix(step / 20).join(" ")})`) };
}

/**
 * Shortens a node's name to fit its label. The start is cut, because names differ at their ends.
 * @param {CanvasRenderingContext2D} context @param {string} text @returns {string}
 */
function fitted(context, text) {
  let tail = [...text].slice(-24);
  const shown = () => (tail.length < [...text].length ? "…" : "") + tail.join("");
  while (tail.length && context.measureText(shown()).width > LABEL_WIDTH - 8) tail = tail.slice(1);
  return shown();
}

/**
 * Paints the map of one signal. GPUs that do not match the filter are faded.
 * @param {HTMLCanvasElement} canvas @param {Layout} layout
 * @param {{signal: "activity" | "kernel", selected: ?string, matches: (gpu: Gpu) => boolean, idleBelow: number}} options
 */
export function paint(canvas, { pitch, width, height, cells, labels }, { signal, selected, matches, idleBelow }) {
  [canvas.width, canvas.height] = [width, height].map((size) => Math.round(size * devicePixelRatio));
  canvas.style.cssText = `width: ${width}px; height: ${height}px`;
  const context = canvas.getContext("2d");
  const colours = palette();
  const size = pitch - (pitch >= 24 ? 3 : pitch >= 12 ? 2 : 1);
  const font = getComputedStyle(canvas).fontFamily;
  context.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(context, { font: `12px ${font}`, textBaseline: "middle", fillStyle: colours.soft });
  for (const { text, x, y } of labels) context.fillText(fitted(context, text), x, y + size / 2);

  Object.assign(context, { font: `500 ${pitch >= 34 ? 12 : 10}px ${font}`, textAlign: "center" });
  const shape = (x, y, grown = 0) => {
    context.beginPath();
    context.roundRect(x - grown, y - grown, size + 2 * grown, size + 2 * grown, size > 6 ? size / 7 : 0);
  };
  for (const { gpu, x, y } of cells) {
    // The map of kernel activity colours a GPU only by what nvidia-smi would show, and not by its state.
    const value = gpu[signal];
    const plain = gpu.state === "down" ? "down" : value == null ? "unknown" : value < idleBelow ? "free" : "working";
    const state = signal === "activity" ? gpu.state : plain;
    context.globalAlpha = matches(gpu) ? 1 : 0.13;
    context.fillStyle = state === "working" ? colours.scale[Math.round(20 * (value ?? 0))] : colours[state];
    if (gpu.alarm && pitch < 12 && signal === "activity") context.fillStyle = colours.down;
    shape(x, y);
    context.fill();
    if (pitch >= 26) {
      const isStrong = state === "working" ? value > 0.7 : ["down", "looks_busy"].includes(state);
      context.fillStyle = isStrong ? colours.card : state === "idle" ? "#3d2800" : state === "free" ? colours.soft : colours.text;
      context.fillText(state === "down" ? "×" : value == null ? "?" : Math.round(100 * value), x + size / 2, y + size / 2 + 0.5);
    }
    if (gpu.alarm && pitch >= 12 && state !== "down" && signal === "activity") {
      Object.assign(context, { strokeStyle: colours.down, lineWidth: 3 });
      shape(x, y, -1.5);
      context.stroke();
    }
  }
  const chosen = cells.find((cell) => cell.gpu.uuid === selected);
  if (!chosen) return;
  Object.assign(context, { globalAlpha: 1, strokeStyle: colours.text, lineWidth: 2 });
  shape(chosen.x, chosen.y, pitch < 12 ? 2 : 0);
  context.stroke();
}
