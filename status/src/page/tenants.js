// The tenants view: each tenant's GPU-hours, and what they cost.

import { amount, bar, card, dot, duration, h, missing, money, named, percent, shortOfMemory, table, tile, update } from "./dom.js";

/**
 * Shows the usage that one pipeline has counted. The only pipeline gets no heading.
 * @param {Record<string, *>} pipeline @param {string} currency @param {boolean} isOnly @returns {Array<*>}
 */
function usageSection({ name, tenant_label, seconds, totals, tenants }, currency, isOnly) {
  const isPriced = totals.cost != null;
  const holders = Object.entries(tenants).filter(([, usage]) => usage.allocated_hours > 0);
  holders.sort(([, a], [, b]) => b.idle_hours - a.idle_hours);
  const most = holders.reduce((most, [, usage]) => Math.max(most, usage.allocated_hours), 0);
  const mean = (usage, hours) => percent((hours ?? NaN) / (usage.allocated_hours + usage.unallocated_hours));
  const row = ([tenant, usage]) => [
    named(tenant),
    bar([["working", usage.busy_hours / most], ["idle", usage.idle_hours / most], ["unknown", usage.unknown_hours / most]]),
    amount(usage.allocated_hours),
    amount(usage.busy_hours),
    amount(usage.idle_hours),
    percent(usage.busy_hours / (usage.busy_hours + usage.idle_hours)),
    mean(usage, usage.kernel_hours),
    mean(usage, usage.sm_hours),
    amount(usage.kilowatt_hours),
    ...(isPriced ? [money(usage.cost, currency), h(usage.idle_cost ? "span.waste" : "span", money(usage.idle_cost, currency))] : []),
  ];
  const headings = ["Tenant", "", ">Allocated", ">Busy", ">Idle", ">Busy ratio", ">Kernel", ">SM", ">kWh", ...(isPriced ? [">Cost", ">Of it idle"] : [])];
  const share = (hours) => `${percent(hours / totals.allocated_hours)} of those allocated`;
  const costing = (cost, otherwise) => (isPriced ? `costing ${money(cost, currency)}` : otherwise);
  return [
    !isOnly && h("h2", "Pipeline ", name),
    h("div.tiles",
      tile("GPU-hours allocated", amount(totals.allocated_hours), costing(totals.cost, `in ${duration(seconds)}`)),
      tile([dot("working"), "Busy"], amount(totals.busy_hours), share(totals.busy_hours)),
      tile([dot("idle"), "Idle"], amount(totals.idle_hours), costing(totals.idle_cost, share(totals.idle_hours))),
      tile([dot("free"), "Unallocated"], amount(totals.unallocated_hours), costing(totals.unallocated_cost, "held by nobody")),
      totals.unknown_hours > 0 && tile([dot("unknown"), "Unknown"], amount(totals.unknown_hours), "no reading, or no known owner")),
    card(["GPU-hours by ", h("code", tenant_label)], `in the ${duration(seconds)} that this process has counted`,
      holders.length ? table(headings, holders, row) : h("p.soft", "No GPU has had a holder. On the agents, add the kubelet or hpc_jobs receiver."),
      h("div.legend", h("span", dot("working"), "Busy"), h("span", dot("idle"), "Idle, which includes GPUs that only look busy"), h("span", dot("unknown"), "Unknown"))),
    totals.unpriced_hours > 0 && card(isPriced ? `The costs leave out ${amount(totals.unpriced_hours)} GPU-hours on models with no price` : "For costs, set a price for each model", "",
      h("pre", "[status]\nprices = { H100 = 2.50, A100 = 1.40 }    # for each GPU and hour")),
  ];
}

/**
 * Draws the tenants view into `main`.
 * @param {HTMLElement} main @param {Record<string, *>} data
 */
export function show(main, { configured, partial, currency, pipelines }) {
  if (!configured) {
    return update(main, [missing("GPU-hours need the gpu_accounting processor",
      "It counts each card's busy and idle time, and its energy, for the tenant that holds it. List it after gpu_normalize, if there is one.",
      '[processors.gpu_accounting]\ntenant_label = "namespace"\n\n[pipelines.main]\nprocessors = ["gpu_accounting"]')]);
  }
  update(main, [
    shortOfMemory(partial),
    pipelines.length ? pipelines.map((pipeline) => usageSection(pipeline, currency, pipelines.length === 1))
      : h("section.card.stack.missing", h("h2", "Nothing has been counted yet"), h("p.soft", "The first figures come two or three intervals of gpu_accounting after the first GPU.")),
  ]);
}
