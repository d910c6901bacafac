// The graph, with rates, drops, queues and errors.

import { bar, bytes, card, dot, duration, h, number, percent, table, tile, update } from "./dom.js";

/** Sources send in bursts, so a rate is over as much of this as the page has seen. In milliseconds. */
const SPAN = 60000;
/** A component is marked for this long after an error. A repeated one is logged once a minute. */
const RECENT = 90000;
const ROLES = { receiver: "received", processor: "made", exporter: "sent" };

/** @typedef {Record<string, *>} Component */
/** The counters of earlier answers. @type {{time: number, counts: Map<string, number>}[]} */
let history = [];

/** @param {Component} own @param {string} reason @returns {string} */
const key = (own, reason = "") => JSON.stringify([own.role, own.name, reason]);

/** @param {number} time @param {Component[]} components */
function remember(time, components) {
  const counts = new Map(components.flatMap((own) =>
    [[key(own), own.points], ...own.dropped.map((drop) => [key(own, drop.reason), drop.points])]));
  // A count that has fallen means that gpupipe has started again.
  const goesOn = (past) => [...past.counts].every(([name, count]) => (counts.get(name) ?? count) >= count);
  history = [...history.filter((past) => past.time < time && time - past.time <= SPAN && goesOn(past)), { time, counts }];
}

/** @param {string[]} keys @returns {?number} The rise of their sum in a second. */
function rate(keys) {
  const [first, last] = [history[0], history.at(-1)];
  const rise = keys.reduce((sum, name) => sum + last.counts.get(name) - (first.counts.get(name) ?? 0), 0);
  return first === last ? null : (1000 * rise) / (last.time - first.time);
}

/** @param {?number} value @returns {string} */
const perSecond = (value) => (value == null ? "…" : `${number(value, value < 10 ? 1 : 0)}/s`);

/** @param {Component} own @param {number} time @returns {HTMLElement} */
function component(own, time) {
  const line = (title, value) => h("div.row.small", h("span.soft", title), value);
  const drops = (isIntended) => rate(own.dropped.filter((drop) => drop.intended === isIntended).map((drop) => key(own, drop.reason)));
  const [taken, lost] = [drops(true), drops(false)];
  const mark = lost > 0 ? ".losing" : time - own.last_error?.time < RECENT ? ".warned" : "";
  return h(`div.component${mark}`,
    h("span.role", own.type === own.name ? own.role : `${own.role} · ${own.type}`),
    h("h3", h("bdi", own.name)),
    line(ROLES[own.role], perSecond(rate([key(own)]))),
    taken > 0 && line("taken out", perSecond(taken)),
    lost > 0 && line("lost", h("span.lost", perSecond(lost))),
    own.queue && line("queued", number(own.queue.points)));
}

/** @param {HTMLElement} main @param {Record<string, *>} data */
export function show(main, data) {
  const { time, pipelines } = data;
  const listed = pipelines.flatMap((pipeline) =>
    Object.keys(ROLES).flatMap((role) => pipeline[`${role}s`].map((own) => Object.assign(own, { role }))));
  const all = [...new Map(listed.map((own) => [key(own), own])).values()];
  remember(time, all);

  const total = (role) => perSecond(rate(all.filter((own) => own.role === role).map((own) => key(own))));
  const drops = all.flatMap((own) => own.dropped.map((drop) => ({ own, ...drop })));
  drops.sort((a, b) => a.intended - b.intended);
  const lost = drops.reduce((sum, drop) => sum + (drop.intended ? 0 : drop.points), 0);
  const queues = all.filter((own) => own.queue);
  const errors = all.filter((own) => own.last_error).sort((a, b) => b.last_error.time - a.last_error.time);
  const who = (own) => [h("bdi", own.name), " ", h("span.soft.small", own.role)];
  const stage = (components) => h("div.stage", components.map((own) => component(own, time)));

  update(main, [
    !data.config_current && h("p.notice.bad", "The last change to the config was refused, so an older one runs. The log says why."),
    h("div.tiles",
      tile("Points received", total("receiver"), `gpupipe ${data.version}`),
      tile("Points sent", total("exporter"), `in ${number(data.active_series)} series`),
      tile([dot("down"), "Points lost"], number(lost), "since the start"),
      tile("Memory", bytes(data.memory_used_bytes), `${percent(data.memory_used_bytes / data.memory_limit_bytes)} of ${bytes(data.memory_limit_bytes)}`)),
    pipelines.map((own) => card(["Pipeline ", h("code", own.name)], "",
      h("div.graph", stage(own.receivers), own.processors.map((processor) => stage([processor])), stage(own.exporters)))),
    card("Last errors", "", errors.length
      ? table(["Component", "Message", ">When"], errors, (own) => [who(own), h("bdi", own.last_error.message), `${duration((time - own.last_error.time) / 1000)} ago`])
      : h("p.soft", "No component has reported one.")),
    queues.length > 0 && card("Queues", "", table(["Exporter", "", ">Size", ">Limit", ">Points", ">Oldest"], queues, ({ name, queue }) => [
      h("bdi", name), bar([["idle", queue.bytes / queue.max_bytes]]), bytes(queue.bytes), bytes(queue.max_bytes), number(queue.points), duration(queue.age_seconds)])),
    card("Drops by reason", "", drops.length
      ? table(["Component", "Reason", "", ">Rate", ">Points"], drops, ({ own, reason, intended, points }) => [
        who(own), h("code", reason), intended ? h("span.soft", "as configured") : h("span.tag.down", "Lost"), perSecond(rate([key(own, reason)])), number(points)])
      : h("p.soft", "No point has been dropped.")),
  ]);
}
