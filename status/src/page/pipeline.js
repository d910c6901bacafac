// The pipeline view: the graph of components, with rates, drops, queues and errors.

import { bar, bytes, card, dot, duration, h, number, percent, table, tile, update } from "./dom.js";

/** The longest window for a rate, in milliseconds. It is long because sources send in bursts. */
const RATE_WINDOW = 60000;
/** How long a component is marked after an error, in milliseconds. A repeated error is logged only once a minute. */
const ERROR_MARK_TIME = 90000;
const ROLES = { receiver: "received", processor: "made", exporter: "sent" };

/** @typedef {Record<string, *>} Component */
/** The counters of the responses within the rate window, oldest first. @type {{time: number, counts: Map<string, number>}[]} */
let history = [];

/**
 * The key in the history of a component's count of points, or of its count of drops for `reason`.
 * @param {Component} component @param {string} reason @returns {string}
 */
const key = (component, reason = "") => JSON.stringify([component.role, component.name, reason]);

/**
 * Adds a response's counters to the history, and forgets those that are too old or from before a restart.
 * @param {number} time @param {Component[]} components
 */
function remember(time, components) {
  const counts = new Map(components.flatMap((component) =>
    [[key(component), component.points], ...component.dropped.map((drop) => [key(component, drop.reason), drop.points])]));
  // A count that has fallen means that gpupipe has started again.
  const isSameProcess = (past) => [...past.counts].every(([name, count]) => (counts.get(name) ?? count) >= count);
  history = [...history.filter((past) => past.time < time && time - past.time <= RATE_WINDOW && isSameProcess(past)), { time, counts }];
}

/**
 * The increase per second of the sum of these counters. Null until the history has two responses.
 * @param {string[]} keys @returns {?number}
 */
function rate(keys) {
  const first = history[0];
  const last = history.at(-1);
  const increase = keys.reduce((sum, name) => sum + last.counts.get(name) - (first.counts.get(name) ?? 0), 0);
  return first === last ? null : (1000 * increase) / (last.time - first.time);
}

/**
 * Formats a rate, or gives an ellipsis while the rate is unknown.
 * @param {?number} value @returns {string}
 */
const perSecond = (value) => (value == null ? "…" : `${number(value, value < 10 ? 1 : 0)}/s`);

/**
 * Builds one component's box in the graph.
 * @param {Component} component @param {number} time @returns {HTMLElement}
 */
function componentBox(component, time) {
  const line = (title, value) => h("div.row.small", h("span.soft", title), value);
  const drops = (isIntended) => rate(component.dropped.filter((drop) => drop.intended === isIntended).map((drop) => key(component, drop.reason)));
  const taken = drops(true);
  const lost = drops(false);
  const mark = lost > 0 ? ".losing" : time - component.last_error?.time < ERROR_MARK_TIME ? ".warned" : "";
  return h(`div.component${mark}`,
    h("span.role", component.type === component.name ? component.role : `${component.role} · ${component.type}`),
    h("h3", h("bdi", component.name)),
    line(ROLES[component.role], perSecond(rate([key(component)]))),
    taken > 0 && line("taken out", perSecond(taken)),
    lost > 0 && line("lost", h("span.lost", perSecond(lost))),
    component.queue && line("queued", number(component.queue.points)));
}

/**
 * Draws the pipeline view into `main`.
 * @param {HTMLElement} main @param {Record<string, *>} data
 */
export function show(main, data) {
  const { time, pipelines } = data;
  const listed = pipelines.flatMap((pipeline) =>
    Object.keys(ROLES).flatMap((role) => pipeline[`${role}s`].map((component) => Object.assign(component, { role }))));
  const all = [...new Map(listed.map((component) => [key(component), component])).values()];
  remember(time, all);

  const total = (role) => perSecond(rate(all.filter((component) => component.role === role).map((component) => key(component))));
  const drops = all.flatMap((component) => component.dropped.map((drop) => ({ component, ...drop })));
  drops.sort((a, b) => a.intended - b.intended);
  const lost = drops.reduce((sum, drop) => sum + (drop.intended ? 0 : drop.points), 0);
  const queues = all.filter((component) => component.queue);
  const errors = all.filter((component) => component.last_error).sort((a, b) => b.last_error.time - a.last_error.time);
  const who = (component) => [h("bdi", component.name), " ", h("span.soft.small", component.role)];
  const stage = (components) => h("div.stage", components.map((component) => componentBox(component, time)));

  update(main, [
    !data.config_current && h("p.notice.bad", "The last change to the config was refused, so an older one runs. The log says why."),
    h("div.tiles",
      tile("Points received", total("receiver"), `gpupipe ${data.version}`),
      tile("Points sent", total("exporter"), `in ${number(data.active_series)} series`),
      tile([dot("down"), "Points lost"], number(lost), "since the start"),
      tile("Memory", bytes(data.memory_used_bytes), `${percent(data.memory_used_bytes / data.memory_limit_bytes)} of ${bytes(data.memory_limit_bytes)}`)),
    pipelines.map((pipeline) => card(["Pipeline ", h("code", pipeline.name)], "",
      h("div.graph", stage(pipeline.receivers), pipeline.processors.map((processor) => stage([processor])), stage(pipeline.exporters)))),
    card("Last errors", "", errors.length
      ? table(["Component", "Message", ">When"], errors, (component) => [who(component), h("bdi", component.last_error.message), `${duration((time - component.last_error.time) / 1000)} ago`])
      : h("p.soft", "No component has reported one.")),
    queues.length > 0 && card("Queues", "", table(["Exporter", "", ">Size", ">Limit", ">Points", ">Oldest"], queues, ({ name, queue }) => [
      h("bdi", name), bar([["idle", queue.bytes / queue.max_bytes]]), bytes(queue.bytes), bytes(queue.max_bytes), number(queue.points), duration(queue.age_seconds)])),
    card("Drops by reason", "", drops.length
      ? table(["Component", "Reason", "", ">Rate", ">Points"], drops, ({ component, reason, intended, points }) => [
        who(component), h("code", reason), intended ? h("span.soft", "as configured") : h("span.tag.down", "Lost"), perSecond(rate([key(component, reason)])), number(points)])
      : h("p.soft", "No point has been dropped.")),
  ]);
}
