// One GPU: who holds it, what it does, and what to do about that.

import { bar, bytes, counted, duration, h, named, number, percent } from "./dom.js";

export const STATES = {
  working: "Working",
  looks_busy: "Only looks busy",
  idle: "Held but idle",
  free: "Free",
  unknown: "Unknown",
  down: "Down",
};

/** @param {string} word As in a label. @returns {string} */
export const spoken = (word = "") =>
  word.replaceAll("_", " ").replace(/\b(xid|ecc|mig|mps)\b/, (own) => own.toUpperCase()).replace(/^./, (own) => own.toUpperCase());

/** @param {{node: string, index: string}} gpu @returns {Array<*>} */
export const place = (gpu) => [named(gpu.node, "(no node)"), " · GPU ", h("bdi", gpu.index)];

/** @param {string} state @returns {HTMLElement} */
const tag = (state) => h(`span.tag.${state}`, STATES[state]);

/** @param {string} spec @param {string} title @param {string} action @returns {HTMLElement} */
const advice = (spec, title, action) => h(spec, h("h3", h("bdi", title)), h("p.small", h("bdi", action)));

/** @param {Record<string, *>} own @returns {HTMLElement} */
function holder(own) {
  if (own.sharing === "unknown") return h("p.soft", "There is no telling who holds it.");
  const namespace = own.namespace !== own.tenant && own.namespace;
  const names = [namespace, own.pod, own.container, own.hpc_job && `job ${own.hpc_job}`].filter(Boolean);
  return h("div",
    h("div.row", h("h3", named(own.tenant)), h("span.soft.small", h("bdi", spoken(own.sharing)), own.share < 1 && `, ${percent(own.share)} of the card`)),
    h("p.soft.small", names.map((name, at) => [at > 0 && " / ", h("bdi", name)])));
}

/** @param {Record<string, *>} own @param {boolean} isDiagnosed @returns {HTMLElement} */
function device(own, isDiagnosed) {
  const meter = (title, value, text = percent(value), kind = "working") =>
    [h("span.soft", title), bar([[kind, value]]), h("span.number", text)];
  const used = own.memory_used_bytes;
  const isWaste = ["idle", "looks_busy"].includes(own.verdict?.verdict) && own.state !== "free";
  return h("div.device.stack.tight",
    own.instance && h("div.row", h("h3", "Instance ", h("bdi", own.instance), " · ", h("bdi", own.profile)), tag(own.state)) || null,
    own.holders.length ? own.holders.map(holder) : h("p.soft", "No holder is known."),
    own.state !== "down" && h("div.meters",
      meter("Kernel", own.kernel, undefined, "unknown"),
      meter("SM activity", own.sm),
      meter("Occupancy", own.occupancy),
      meter("Tensor", own.tensor),
      meter("DRAM", own.dram),
      meter("Memory", used / (used + (own.memory_free_bytes ?? Infinity)), bytes(used), "unknown")),
    own.signal && own.signal !== "sm" && h("p.soft.small", `It has no SM activity to go by, so its state is from ${own.signal} activity.`),
    own.verdict && advice(isWaste ? "div.notice" : "div", `Verdict: ${spoken(own.verdict.verdict)}`, own.verdict.action),
    !own.verdict && own.state !== "down" && h("p.soft.small", isDiagnosed
      ? "No verdict: they take half a window of samples, and not every workload has one."
      : ["For a verdict and what to do, add ", h("code", "[processors.gpu_diagnose]"), " to the pipeline."]));
}

/** @param {?Record<string, *>} gpu @param {string} back The address without it. @returns {Array<*>} */
export function describe(gpu, back) {
  const close = h("a.small", { href: back }, "← All GPUs");
  if (!gpu) return [close, h("p.soft", "This GPU has not reported lately.")];
  const figures = [gpu.watts != null && `${number(gpu.watts)} W`, gpu.celsius != null && `${number(gpu.celsius)} °C`];
  const xid = (own) => advice(own.severity === "critical" ? "div.notice.bad" : "div",
    `XID ${own.xid}, ${counted(own.count, "time")}: ${own.meaning}`, `${spoken(own.action)}.`);
  return [
    h("div.stack.tight", close,
      h("div.row", h("h2", place(gpu)), tag(gpu.state)),
      h("p.soft.small", h("bdi", gpu.model), figures.filter(Boolean).map((text) => ` · ${text}`), h("br"), h("bdi", gpu.uuid)),
      gpu.seconds_since_reading > 60 && h("p.notice", `Its last reading came ${duration(gpu.seconds_since_reading)} ago.`),
      gpu.health.map((own) => advice(own.verdict === "power_capped" ? "div" : "div.notice.bad", spoken(own.verdict), own.action)),
      gpu.xids.map(xid)),
    gpu.devices.map((own) => device(own, gpu.diagnosed)),
  ];
}
