// The fleet: real activity beside kernel activity, and one GPU or the findings next to them.

import { bar, card, counted, dot, get, h, missing, money, named, number, percent, shortOfMemory, table, tile, update } from "./dom.js";
import { describe, place, spoken, STATES } from "./gpu.js";
import { arrange, gpuAt, paint } from "./heatmap.js";

const HOURS_IN_A_MONTH = 730;
const FINDINGS = 4;

/** What is on the screen. The address holds `gpu`, the one that is chosen, and `q`, the filter. */
let now = { fleet: null, address: new URLSearchParams(), layout: null };

/** @param {Record<string, string>} changes An empty value is removed. @returns {string} */
function link(changes) {
  const pairs = Object.entries({ ...Object.fromEntries(now.address), ...changes });
  return `#fleet?${new URLSearchParams(pairs.filter(([, value]) => value))}`;
}

/** @param {?number} hourly @returns {?string} */
const monthly = (hourly) => (hourly ? `${money(hourly * HOURS_IN_A_MONTH, now.fleet.currency)} a month` : null);

const [top, panel, below] = [h("div.stack"), h("aside.card.stack"), h("div.stack")];
const tip = h("div", { id: "tip", hidden: "" });
const filter = h("input", { type: "search", placeholder: "Filter: tenant, node…", "aria-label": "Filter by tenant, node, model or state" });
filter.addEventListener("input", () => location.replace(link({ q: filter.value })));

const maps = [
  ["activity", "Real activity", "the share of the SMs at work"],
  ["kernel", "Kernel activity", "“utilisation”, as in nvidia-smi"],
].map(([signal, title, note]) => {
  const canvas = h("canvas", { tabindex: "0", role: "img", "aria-label": `${title} of each GPU. The arrow keys choose one.` });
  const under = (event) => gpuAt(now.layout, event.offsetX, event.offsetY);
  canvas.addEventListener("click", (event) => (location.hash = link({ gpu: under(event)?.uuid })));
  canvas.addEventListener("mousemove", (event) => point(under(event), event));
  canvas.addEventListener("mouseleave", () => point());
  canvas.addEventListener("keydown", step);
  const mean = h("h2");
  return { signal, canvas, mean, box: h("div", h("div.row", h("h2", title), mean), h("p.soft.small", note), canvas) };
});

const legend = h("div.legend",
  h("span", dot("scale"), "Working, 5 to 100%"),
  Object.entries(STATES).slice(1).map(([state, title]) => h("span", dot(state), state === "down" ? "Down or faulty" : title)));
const middle = h("div.fleet",
  h("div.stack", h("section.card.stack", h("div.maps", maps.map((map) => map.box)), h("div.row.wrap", legend, filter), tip), below),
  panel);

/** @param {import("./heatmap.js").Gpu} [gpu] @param {MouseEvent} [event] */
function point(gpu, event) {
  tip.hidden = !gpu;
  if (!gpu) return;
  update(tip, [
    h("h3", place(gpu)),
    h("p", STATES[gpu.state], gpu.tenants.map((name) => [" · ", named(name)])),
    h("p", `Real ${percent(gpu.activity)}, kernel ${percent(gpu.kernel)}`),
  ]);
  tip.style.cssText = `left: ${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 8)}px; top: ${event.clientY + 16}px`;
}

/** @param {KeyboardEvent} event */
function step(event) {
  const move = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
  if (!move) return;
  event.preventDefault();
  const { cells, pitch } = now.layout;
  const at = cells.findIndex((cell) => cell.gpu.uuid === now.address.get("gpu"));
  const next = at < 0 ? cells[0]?.gpu : move[0] ? cells[at + move[0]]?.gpu : gpuAt(now.layout, cells[at].x, cells[at].y + move[1] * pitch);
  if (next) location.replace(link({ gpu: next.uuid }));
}

/** dcgm-exporter's default counters have no SM activity. @returns {HTMLElement | false} */
function unprofiled() {
  const { gpus, unprofiled } = now.fleet.totals;
  return unprofiled > 0 && h("p.notice",
    `${number(unprofiled, 1)} of ${counted(Math.round(gpus), "GPU")} give no SM activity. For them the left map is no more real than the right, and a job that only looks busy counts as working. Add `,
    h("code", "DCGM_FI_PROF_SM_ACTIVE"), " to dcgm-exporter's counters, or run ", h("code", "gpupipe doctor"), " on the node.");
}

/** @returns {HTMLElement} */
function tiles() {
  const { totals, gpus } = now.fleet;
  const state = (name, note) =>
    tile([dot(name), STATES[name]], number(totals[name], 1), note ?? `${percent(totals[name] / totals.gpus)} of the fleet`);
  const faulty = gpus.filter((gpu) => gpu.alarm).length;
  return h("div.tiles",
    tile("GPUs", number(gpus.length), `${counted(new Set(gpus.map((gpu) => gpu.node)).size, "node")}, ${number(totals.watts / 1000, 1)} kW`),
    state("working"),
    state("idle", monthly(totals.idle_cost_per_hour)),
    totals.profiled > 0 || !totals.unprofiled ? state("looks_busy", monthly(totals.looks_busy_cost_per_hour))
      : tile([dot("looks_busy"), STATES.looks_busy], number(null), "This needs SM activity"),
    state("free"),
    totals.unknown > 0 && state("unknown"),
    tile([dot("down"), "Down or faulty"], number(faulty), faulty ? `${number(totals.down)} down` : "No alarm"));
}

/** @param {import("./heatmap.js").Gpu[]} gpus @returns {Array<*>} */
function findings(gpus) {
  const list = (kind, title, fits, note) => {
    const found = gpus.filter(fits);
    const item = (gpu) => h("a.finding.small", { href: link({ gpu: gpu.uuid }) }, h("div.row", h("span", place(gpu)), h("span.soft", note(gpu))));
    return found.length > 0 && h("div.stack.tight",
      h("div.row", h("h3", dot(kind), title), found.length > FINDINGS && h("span.soft.small", `${FINDINGS} of ${number(found.length)}`)),
      found.slice(0, FINDINGS).map(item));
  };
  const holder = (gpu) => named(gpu.tenants.join(", "));
  const lists = [
    list("down", "Down or faulty", (gpu) => gpu.alarm, (gpu) => h("bdi", spoken(gpu.alarm))),
    list("looks_busy", STATES.looks_busy, (gpu) => gpu.state === "looks_busy", holder),
    list("unknown", "Silent, or of an unknown owner", (gpu) => gpu.state === "unknown", (gpu) => h("bdi", gpu.tenants.join(", "))),
    list("idle", STATES.idle, (gpu) => gpu.state === "idle", holder),
  ].filter(Boolean);
  const note = lists.length ? "Choose a GPU for its holder and verdict." : "No fault and no waste here. Choose a GPU for its figures.";
  return [h("div", h("h2", "Worth a look"), h("p.soft.small", note)), lists];
}

/** @returns {HTMLElement} */
function holders() {
  const waste = (own) => own.idle + own.looks_busy;
  const tenants = Object.entries(now.fleet.tenants).sort(([, a], [, b]) => waste(b) - waste(a));
  if (!tenants.length) {
    return card("Who holds them", "", h("p.soft", "No holder is known. On the agents, add the ", h("code", "kubelet"), " or ", h("code", "hpc_jobs"), " receiver."));
  }
  const most = tenants.reduce((most, [, own]) => Math.max(most, own.gpus), 0);
  const row = ([name, own]) => [
    h("a", { href: link({ q: name, gpu: "" }) }, named(name)),
    number(own.gpus, 1, 1),
    bar(["working", "looks_busy", "idle", "unknown"].map((state) => [state, own[state] / most])),
    percent(own.activity),
    percent(own.kernel),
    h("span.waste", monthly(own.idle_cost_per_hour + own.looks_busy_cost_per_hour) ?? (waste(own) ? counted(waste(own), "GPU") : "")),
  ];
  return card("Who holds them", "now", table(["Tenant", ">GPUs", "", ">Real", ">Kernel", ">Wasted"], tenants, row));
}

/** @param {HTMLElement} main @param {Record<string, *>} fleet @param {URLSearchParams} address */
export function show(main, fleet, address) {
  now = { ...now, fleet, address };
  if (!fleet.configured) {
    return main.replaceChildren(missing("No pipeline is known to carry GPUs",
      "This view needs an nvml, dcgm or amd receiver. For what agents or dcgm-exporter send, add gpu_normalize; gpu_diagnose gives the verdicts.",
      '[processors.gpu_normalize]\n[processors.gpu_diagnose]\n\n[pipelines.main]\nprocessors = ["gpu_normalize", "gpu_diagnose"]'));
  } else if (!fleet.gpus.length) {
    return main.replaceChildren(h("section.card.stack.missing", h("h2", "No GPU has reported yet"),
      h("p.soft", "The ", h("a", { href: "#pipeline" }, "pipeline"), " shows whether points arrive, and ", h("code", "gpupipe doctor"), " what a machine offers.")));
  }
  if (!middle.isConnected) main.replaceChildren(top, middle);
  update(top, [shortOfMemory(fleet.partial), unprofiled(), tiles()]);
  update(below, [holders()]);

  const [selected, query] = [address.get("gpu"), address.get("q") ?? ""];
  if (document.activeElement !== filter) filter.value = query;
  const words = query.toLowerCase().split(" ").filter(Boolean);
  const text = (gpu) => [gpu.node, gpu.model, gpu.uuid, STATES[gpu.state], gpu.alarm && "faulty", ...gpu.tenants].join(" ").toLowerCase();
  const matches = (gpu) => words.every((word) => text(gpu).includes(word));
  now.layout = arrange(fleet.gpus, maps[0].box.clientWidth);
  for (const { signal, canvas, mean } of maps) {
    mean.textContent = percent(fleet.totals[signal]);
    paint(canvas, now.layout, { signal, selected, matches });
  }
  if (!selected) return update(panel, findings(fleet.gpus.filter(matches)));
  get(`gpu?${new URLSearchParams({ uuid: selected })}`).then(
    (gpu) => now.address.get("gpu") === selected && update(panel, describe(gpu, link({ gpu: "" }))),
    () => {}, // The header says so when gpupipe does not answer.
  );
}
