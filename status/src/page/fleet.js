// The fleet view: heat maps of real and of kernel activity, beside a panel with the selected GPU or the findings.

import { bar, card, counted, dot, get, h, missing, money, named, number, percent, shortOfMemory, table, tile, update } from "./dom.js";
import { describe, gpuTitle, humanize, STATES } from "./gpu.js";
import { arrange, gpuAt, paint } from "./heatmap.js";

const HOURS_IN_A_MONTH = 730;
const MAX_FINDINGS = 4;

/** The data on the screen. In `address`, `gpu` is the selected GPU's id and `q` is the filter. */
let shown = { fleet: null, address: new URLSearchParams(), layout: null };

/**
 * The link to the fleet view with `changes` made to the current address.
 * @param {Record<string, string>} changes An empty value is removed. @returns {string}
 */
function link(changes) {
  const pairs = Object.entries({ ...Object.fromEntries(shown.address), ...changes });
  return `#fleet?${new URLSearchParams(pairs.filter(([, value]) => value))}`;
}

/**
 * Formats an hourly cost as a cost for a month. Null if there is no cost.
 * @param {?number} hourly @returns {?string}
 */
const monthly = (hourly) => (hourly ? `${money(hourly * HOURS_IN_A_MONTH, shown.fleet.currency)} a month` : null);

const top = h("div.stack");
const panel = h("aside.card.stack");
const below = h("div.stack");
const tip = h("div", { id: "tip", hidden: "" });
const filter = h("input", { type: "search", placeholder: "Filter: tenant, node…", "aria-label": "Filter by tenant, node, model or state" });
filter.addEventListener("input", () => location.replace(link({ q: filter.value })));

const maps = [
  ["activity", "Real activity", "the share of the SMs at work"],
  ["kernel", "Kernel activity", "“utilisation”, as in nvidia-smi"],
].map(([signal, title, note]) => {
  const canvas = h("canvas", { tabindex: "0", role: "img", "aria-label": `${title} of each GPU. The arrow keys choose one.` });
  const under = (event) => gpuAt(shown.layout, event.offsetX, event.offsetY);
  canvas.addEventListener("click", (event) => (location.hash = link({ gpu: under(event)?.uuid })));
  canvas.addEventListener("mousemove", (event) => showTooltip(under(event), event));
  canvas.addEventListener("mouseleave", () => showTooltip());
  canvas.addEventListener("keydown", moveSelection);
  const mean = h("h2");
  return { signal, canvas, mean, box: h("div", h("div.row", h("h2", title), mean), h("p.soft.small", note), canvas) };
});

/** The legend's range for a working GPU, which starts at the configured `idle_below`. */
const workingRange = document.createTextNode("");
const legend = h("div.legend",
  h("span", dot("scale"), workingRange),
  Object.entries(STATES).slice(1).map(([state, title]) => h("span", dot(state), state === "down" ? "Down or faulty" : title)));
const middle = h("div.fleet",
  h("div.stack", h("section.card.stack", h("div.maps", maps.map((map) => map.box)), h("div.row.wrap", legend, filter), tip), below),
  panel);

/**
 * Shows the tooltip of `gpu` at the mouse pointer, or hides the tooltip if there is no GPU.
 * @param {import("./heatmap.js").Gpu} [gpu] @param {MouseEvent} [event]
 */
function showTooltip(gpu, event) {
  tip.hidden = !gpu;
  if (!gpu) return;
  update(tip, [
    h("h3", gpuTitle(gpu)),
    h("p", STATES[gpu.state], gpu.tenants.map((name) => [" · ", named(name)])),
    h("p", `Real ${percent(gpu.activity)}, kernel ${percent(gpu.kernel)}`),
  ]);
  tip.style.cssText = `left: ${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 8)}px; top: ${event.clientY + 16}px`;
}

/**
 * Selects the neighbouring GPU in an arrow key's direction.
 * @param {KeyboardEvent} event
 */
function moveSelection(event) {
  const move = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
  if (!move) return;
  event.preventDefault();
  const { cells, pitch } = shown.layout;
  const at = cells.findIndex((cell) => cell.gpu.uuid === shown.address.get("gpu"));
  const [right, down] = move;
  let next;
  if (at < 0) next = cells[0]?.gpu;
  else if (right) next = cells[at + right]?.gpu;
  else next = gpuAt(shown.layout, cells[at].x, cells[at].y + down * pitch);
  if (next) location.replace(link({ gpu: next.uuid }));
}

/**
 * Builds the warning that some GPUs give no SM activity, which dcgm-exporter's default counters lack.
 * @returns {HTMLElement | false}
 */
function unprofiled() {
  const { gpus, unprofiled } = shown.fleet.totals;
  return unprofiled > 0 && h("p.notice",
    `${number(unprofiled, 1)} of ${counted(Math.round(gpus), "GPU")} give no SM activity. For them the left map is no more real than the right, and a job that only looks busy counts as working. Add `,
    h("code", "DCGM_FI_PROF_SM_ACTIVE"), " to dcgm-exporter's counters, or run ", h("code", "gpupipe doctor"), " on the node.");
}

/**
 * Builds the row of tiles that counts the GPUs by state.
 * @returns {HTMLElement}
 */
function tiles() {
  const { totals, gpus } = shown.fleet;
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

/**
 * Lists the first few GPUs that are faulty, only look busy, are unknown, or are idle.
 * @param {import("./heatmap.js").Gpu[]} gpus @returns {Array<*>}
 */
function findings(gpus) {
  const list = (kind, title, fits, note) => {
    const found = gpus.filter(fits);
    const item = (gpu) => h("a.finding.small", { href: link({ gpu: gpu.uuid }) }, h("div.row", h("span", gpuTitle(gpu)), h("span.soft", note(gpu))));
    return found.length > 0 && h("div.stack.tight",
      h("div.row", h("h3", dot(kind), title), found.length > MAX_FINDINGS && h("span.soft.small", `${MAX_FINDINGS} of ${number(found.length)}`)),
      found.slice(0, MAX_FINDINGS).map(item));
  };
  const holder = (gpu) => named(gpu.tenants.join(", "));
  const lists = [
    list("down", "Down or faulty", (gpu) => gpu.alarm, (gpu) => h("bdi", humanize(gpu.alarm))),
    list("looks_busy", STATES.looks_busy, (gpu) => gpu.state === "looks_busy", holder),
    list("unknown", "Silent, or of an unknown owner", (gpu) => gpu.state === "unknown", (gpu) => h("bdi", gpu.tenants.join(", "))),
    list("idle", STATES.idle, (gpu) => gpu.state === "idle", holder),
  ].filter(Boolean);
  const note = lists.length ? "Choose a GPU for its holder and verdict." : "No fault and no waste here. Choose a GPU for its figures.";
  return [h("div", h("h2", "Worth a look"), h("p.soft.small", note)), lists];
}

/**
 * Builds the table of the tenants that hold GPUs, the most wasteful first.
 * @returns {HTMLElement}
 */
function holders() {
  const waste = (sums) => sums.idle + sums.looks_busy;
  const tenants = Object.entries(shown.fleet.tenants).sort(([, a], [, b]) => waste(b) - waste(a));
  if (!tenants.length) {
    return card("Who holds them", "", h("p.soft", "No holder is known. On the agents, add the ", h("code", "kubelet"), " or ", h("code", "hpc_jobs"), " receiver."));
  }
  const most = tenants.reduce((most, [, sums]) => Math.max(most, sums.gpus), 0);
  const row = ([name, sums]) => [
    h("a", { href: link({ q: name, gpu: "" }) }, named(name)),
    number(sums.gpus, 1, 1),
    bar(["working", "looks_busy", "idle", "unknown"].map((state) => [state, sums[state] / most])),
    percent(sums.activity),
    percent(sums.kernel),
    h("span.waste", monthly(sums.idle_cost_per_hour + sums.looks_busy_cost_per_hour) ?? (waste(sums) ? counted(waste(sums), "GPU") : "")),
  ];
  return card("Who holds them", "now", table(["Tenant", ">GPUs", "", ">Real", ">Kernel", ">Wasted"], tenants, row));
}

/**
 * Draws the fleet view into `main`.
 * @param {HTMLElement} main @param {Record<string, *>} fleet @param {URLSearchParams} address
 */
export function show(main, fleet, address) {
  shown = { ...shown, fleet, address };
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
  workingRange.data = `Working, ${number(100 * fleet.idle_below, 1)} to 100%`;

  const selected = address.get("gpu");
  const query = address.get("q") ?? "";
  if (document.activeElement !== filter) filter.value = query;
  const words = query.toLowerCase().split(" ").filter(Boolean);
  const text = (gpu) => [gpu.node, gpu.model, gpu.uuid, STATES[gpu.state], gpu.alarm && "faulty", ...gpu.tenants].join(" ").toLowerCase();
  const matches = (gpu) => words.every((word) => text(gpu).includes(word));
  shown.layout = arrange(fleet.gpus, maps[0].box.clientWidth);
  for (const { signal, canvas, mean } of maps) {
    mean.textContent = percent(fleet.totals[signal]);
    paint(canvas, shown.layout, { signal, selected, matches, idleBelow: fleet.idle_below });
  }
  if (!selected) return update(panel, findings(fleet.gpus.filter(matches)));
  get(`gpu?${new URLSearchParams({ uuid: selected })}`).then(
    (gpu) => shown.address.get("gpu") === selected && update(panel, describe(gpu, link({ gpu: "" }))),
    () => {}, // A failed request is ignored, since the page's header shows when gpupipe does not answer.
  );
}
