// The cardinality view: each tenant's series against its limit, and the metrics that exceed the limits.

import { bar, card, dot, h, missing, named, number, percent, table, tile, update } from "./dom.js";

/** What happens to a series over the limit, for each value of a budget's `overflow`. */
const OUTCOMES = { fold: "folded", drop: "dropped", report: "passed on, and only reported" };

/**
 * Shows one budget: its totals, its tenants and its blame list. The only budget gets no heading.
 * @param {Record<string, *>} budget @param {boolean} isOnly @returns {Array<*>}
 */
function budgetSection({ name, tenant_label, overflow, max_series, series, points, tenants, blame }, isOnly) {
  const fullness = (usage) => (usage.max_series ? usage.series / usage.max_series : 0);
  const rows = Object.entries(tenants);
  rows.sort(([, a], [, b]) => (b.folded_series ?? 0) - (a.folded_series ?? 0) || fullness(b) - fullness(a) || b.series - a.series);
  const blamed = new Set(blame.map((entry) => entry.tenant));
  // With `overflow = "drop"` no series is folded, so a tenant counts as over its limit if the
  // response lists one of its metrics as exceeding a limit (in `blame`).
  const isOver = ([tenant, usage]) => usage.folded_series > 0 || (overflow === "drop" && blamed.has(tenant));
  const folded = rows.reduce((sum, [, usage]) => sum + (usage.folded_series ?? 0), 0);
  const lost = Object.entries(points).reduce((sum, [outcome, count]) => sum + (["passed", "folded"].includes(outcome) ? 0 : count), 0);
  const row = ([tenant, usage]) => [
    named(tenant),
    usage.max_series != null && bar([[isOver([tenant, usage]) ? "idle" : "working", fullness(usage)]]),
    number(usage.series),
    usage.max_series == null ? h("span.soft", "none") : number(usage.max_series),
    usage.folded_series ? h("span.waste", number(usage.folded_series)) : "0",
    number(usage.points_per_second),
    isOver([tenant, usage]) && h("span.tag.warn", "Over budget"),
  ];
  const blameRow = (entry) => [named(entry.tenant), h("code", h("bdi", entry.metric)), h("code", named(entry.label, "–")), number(entry.points)];
  return [
    !isOnly && h("h2", "Budget ", name),
    h("div.tiles",
      tile("Series going out", number(series.limit), max_series == null ? "within the tenants' limits" : `${percent(series.limit / max_series)} of ${number(max_series)}`),
      tile([dot("idle"), overflow === "report" ? "Series that would fold" : "Series being folded"], number(folded), "into a few that keep their totals"),
      tile("Health series", number(series.health_reserve), "in a reserve on top of the limits"),
      tile([dot("down"), overflow === "report" ? "Points that would drop" : "Points dropped"], number(lost), "over a limit, and not folded")),
    card(tenant_label ? ["Series by ", h("code", tenant_label)] : "Series", `a series with no slot is ${OUTCOMES[overflow]}`,
      table(["Tenant", "", ">Series", ">Limit", ">Folded", ">Points a second", ">"], rows, row)),
    card("To blame", "series with no slot in the last ten minutes, and their label with the most values",
      blame.length ? table(["Tenant", "Metric", "Label", ">Points over"], blame, blameRow) : h("p.soft", "Nobody is over the budget.")),
  ];
}

/**
 * Draws the cardinality view into `main`.
 * @param {HTMLElement} main @param {Record<string, *>} data
 */
export function show(main, { configured, active_series, budgets }) {
  update(main, configured ? budgets.map((budget) => budgetSection(budget, budgets.length === 1)) : [
    missing("Limits need the budget processor",
      `${number(active_series)} series go out now, with no limit. A budget holds each tenant to one, and keeps its totals right. With overflow = "report" it only shows what it would do. List it last.`,
      '[processors.budget]\ntenant_label = "namespace"\nmax_series_per_tenant = 5000\nshed = ["container", "pod"]\noverflow = "report"\n\n[pipelines.main]\nprocessors = ["budget"]'),
  ]);
}
