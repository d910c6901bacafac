// Each tenant against its budget, and who is to blame.

import { bar, card, dot, h, missing, named, number, percent, table, tile, update } from "./dom.js";

/** By `overflow`, what becomes of a series with no slot. */
const FATES = { fold: "folded", drop: "dropped", report: "passed on, and only reported" };

/** @param {Record<string, *>} own @param {boolean} isOnly @returns {Array<*>} */
function budget({ name, tenant_label, overflow, max_series, series, points, tenants, blame }, isOnly) {
  const fullness = (own) => (own.max_series ? own.series / own.max_series : 0);
  const rows = Object.entries(tenants);
  rows.sort(([, a], [, b]) => (b.folded_series ?? 0) - (a.folded_series ?? 0) || fullness(b) - fullness(a) || b.series - a.series);
  const blamed = new Set(blame.map((own) => own.tenant));
  // Under `drop`, the budget does not remember the series that it turns away.
  const isOver = ([tenant, own]) => own.folded_series > 0 || (overflow === "drop" && blamed.has(tenant));
  const folded = rows.reduce((sum, [, own]) => sum + (own.folded_series ?? 0), 0);
  const lost = Object.entries(points).reduce((sum, [fate, count]) => sum + (["passed", "folded"].includes(fate) ? 0 : count), 0);
  const row = ([tenant, own]) => [
    named(tenant),
    own.max_series != null && bar([[isOver([tenant, own]) ? "idle" : "working", fullness(own)]]),
    number(own.series),
    own.max_series == null ? h("span.soft", "none") : number(own.max_series),
    own.folded_series ? h("span.waste", number(own.folded_series)) : "0",
    number(own.points_per_second),
    isOver([tenant, own]) && h("span.tag.warn", "Over budget"),
  ];
  const culprit = (own) => [named(own.tenant), h("code", h("bdi", own.metric)), h("code", named(own.label, "–")), number(own.points)];
  return [
    !isOnly && h("h2", "Budget ", name),
    h("div.tiles",
      tile("Series going out", number(series.limit), max_series == null ? "within the tenants' limits" : `${percent(series.limit / max_series)} of ${number(max_series)}`),
      tile([dot("idle"), overflow === "report" ? "Series that would fold" : "Series being folded"], number(folded), "into a few that keep their totals"),
      tile("Health series", number(series.health_reserve), "in a reserve on top of the limits"),
      tile([dot("down"), overflow === "report" ? "Points that would drop" : "Points dropped"], number(lost), "over a limit, and not folded")),
    card(tenant_label ? ["Series by ", h("code", tenant_label)] : "Series", `a series with no slot is ${FATES[overflow]}`,
      table(["Tenant", "", ">Series", ">Limit", ">Folded", ">Points a second", ">"], rows, row)),
    card("To blame", "series with no slot in the last ten minutes, and their label with the most values",
      blame.length ? table(["Tenant", "Metric", "Label", ">Points over"], blame, culprit) : h("p.soft", "Nobody is over the budget.")),
  ];
}

/** @param {HTMLElement} main @param {Record<string, *>} data */
export function show(main, { configured, active_series, budgets }) {
  update(main, configured ? budgets.map((own) => budget(own, budgets.length === 1)) : [
    missing("Limits need the budget processor",
      `${number(active_series)} series go out now, with no limit. A budget holds each tenant to one, and keeps its totals right. With overflow = "report" it only shows what it would do. List it last.`,
      '[processors.budget]\ntenant_label = "namespace"\nmax_series_per_tenant = 5000\nshed = ["container", "pod"]\noverflow = "report"\n\n[pipelines.main]\nprocessors = ["budget"]'),
  ]);
}
