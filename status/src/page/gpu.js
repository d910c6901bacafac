// The panel for one GPU: its holders, readings, verdicts and faults.

import { bar, bytes, counted, duration, h, named, number, percent } from "./dom.js";

/** The title of each GPU state. */
export const STATES = {
  working: "Working",
  looks_busy: "Only looks busy",
  idle: "Held but idle",
  free: "Free",
  unknown: "Unknown",
  down: "Down",
};

/**
 * Turns a label value such as "critical_xid" into a title such as "Critical XID".
 * @param {string} word @returns {string}
 */
export const humanize = (word = "") =>
  word.replaceAll("_", " ").replace(/\b(xid|ecc|mig|mps)\b/, (text) => text.toUpperCase()).replace(/^./, (text) => text.toUpperCase());

/**
 * Names a GPU by its node and index.
 * @param {{node: string, index: string}} gpu @returns {Array<*>}
 */
export const gpuTitle = (gpu) => [named(gpu.node, "(no node)"), " · GPU ", h("bdi", gpu.index)];

/**
 * Builds the coloured tag of a GPU's state.
 * @param {string} state @returns {HTMLElement}
 */
const tag = (state) => h(`span.tag.${state}`, STATES[state]);

/**
 * Builds a box with a finding and the action to take.
 * @param {string} spec @param {string} title @param {string} action @returns {HTMLElement}
 */
const advice = (spec, title, action) => h(spec, h("h3", h("bdi", title)), h("p.small", h("bdi", action)));

/**
 * Shows one holder of a device: its tenant, workload and share.
 * @param {Record<string, *>} allocation @returns {HTMLElement}
 */
function holderSection(allocation) {
  if (allocation.sharing === "unknown") return h("p.soft", "There is no telling who holds it.");
  const namespace = allocation.namespace !== allocation.tenant && allocation.namespace;
  const names = [namespace, allocation.pod, allocation.container, allocation.hpc_job && `job ${allocation.hpc_job}`].filter(Boolean);
  return h("div",
    h("div.row", h("h3", named(allocation.tenant)), h("span.soft.small", h("bdi", humanize(allocation.sharing)), allocation.share < 1 && `, ${percent(allocation.share)} of the card`)),
    h("p.soft.small", names.map((name, at) => [at > 0 && " / ", h("bdi", name)])));
}

/**
 * Shows one device, a whole card or a partition: its holders, readings and verdict.
 * @param {Record<string, *>} device @param {boolean} isDiagnosed @returns {HTMLElement}
 */
function deviceSection(device, isDiagnosed) {
  const meter = (title, value, text = percent(value), kind = "working") =>
    [h("span.soft", title), bar([[kind, value]]), h("span.number", text)];
  const used = device.memory_used_bytes;
  const isWaste = ["idle", "looks_busy"].includes(device.verdict?.verdict) && device.state !== "free";
  return h("div.device.stack.tight",
    device.instance && h("div.row", h("h3", "Instance ", h("bdi", device.instance), " · ", h("bdi", device.profile)), tag(device.state)) || null,
    device.holders.length ? device.holders.map(holderSection) : h("p.soft", "No holder is known."),
    device.state !== "down" && h("div.meters",
      meter("Kernel", device.kernel, undefined, "unknown"),
      meter("SM activity", device.sm),
      meter("Occupancy", device.occupancy),
      meter("Tensor", device.tensor),
      meter("DRAM", device.dram),
      meter("Memory", used / (used + (device.memory_free_bytes ?? Infinity)), bytes(used), "unknown")),
    device.signal && device.signal !== "sm" && h("p.soft.small", `It has no SM activity to go by, so its state is from ${device.signal} activity.`),
    device.verdict && advice(isWaste ? "div.notice" : "div", `Verdict: ${humanize(device.verdict.verdict)}`, device.verdict.action),
    !device.verdict && device.state !== "down" && h("p.soft.small", isDiagnosed
      ? "No verdict: they take half a window of samples, and not every workload has one."
      : ["For a verdict and what to do, add ", h("code", "[processors.gpu_diagnose]"), " to the pipeline."]));
}

/**
 * Builds the panel's contents. `gpu` is null if the GPU has not reported lately.
 * @param {?Record<string, *>} gpu @param {string} back The link back to the list of all GPUs. @returns {Array<*>}
 */
export function describe(gpu, back) {
  const close = h("a.small", { href: back }, "← All GPUs");
  if (!gpu) return [close, h("p.soft", "This GPU has not reported lately.")];
  const readings = [gpu.watts != null && `${number(gpu.watts)} W`, gpu.celsius != null && `${number(gpu.celsius)} °C`];
  const xid = (error) => advice(error.severity === "critical" ? "div.notice.bad" : "div",
    `XID ${error.xid}, ${counted(error.count, "time")}: ${error.meaning}`, `${humanize(error.action)}.`);
  return [
    h("div.stack.tight", close,
      h("div.row", h("h2", gpuTitle(gpu)), tag(gpu.state)),
      h("p.soft.small", h("bdi", gpu.model), readings.filter(Boolean).map((text) => ` · ${text}`), h("br"), h("bdi", gpu.uuid)),
      gpu.seconds_since_reading > 60 && h("p.notice", `Its last reading came ${duration(gpu.seconds_since_reading)} ago.`),
      gpu.health.map((fault) => advice(fault.verdict === "power_capped" ? "div" : "div.notice.bad", humanize(fault.verdict), fault.action)),
      gpu.xids.map(xid)),
    gpu.devices.map((device) => deviceSection(device, gpu.diagnosed)),
  ];
}
