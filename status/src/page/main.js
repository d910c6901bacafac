// Chooses the view by the address, and keeps it fresh.

import * as cardinality from "./cardinality.js";
import { get } from "./dom.js";
import * as fleet from "./fleet.js";
import * as pipeline from "./pipeline.js";
import * as tenants from "./tenants.js";

/** Each has `show(main, data, address)`, where the address is what follows "?" in the fragment. */
const VIEWS = new Map(Object.entries({ fleet, tenants, cardinality, pipeline }));
const PERIOD = 2000;

const main = document.querySelector("main");
const [live, simulated, json, theme] = ["live", "simulated", "json", "theme"].map((id) => document.getElementById(id));
/** The view on the screen, and its last data. */
let shown = { name: "", data: null };
/** Counts the refreshes, so that a slow answer never replaces a newer one. */
let turn = 0;
let timer;

function route() {
  const [, name, query] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  return { name: VIEWS.has(name) ? name : "fleet", address: new URLSearchParams(query) };
}

function draw() {
  const { name, address } = route();
  if (shown.name === name && shown.data) VIEWS.get(name).show(main, shown.data, address);
}

async function refresh() {
  clearTimeout(timer);
  const [own, began, { name }] = [++turn, performance.now(), route()];
  const data = await get(name).catch(() => null);
  if (own !== turn) return;
  // A large fleet, or a slow link, is asked less often.
  if (!document.hidden) timer = setTimeout(refresh, Math.max(PERIOD, 10 * Math.min(1000, performance.now() - began)));
  document.body.classList.toggle("offline", !data);
  live.textContent = data ? "Live" : "gpupipe does not answer";
  if (!data) return;
  simulated.hidden = !data.simulated;
  shown = { name, data };
  draw();
}

function navigate() {
  const { name } = route();
  if (shown.name === name) return draw();
  shown = { name, data: null };
  main.replaceChildren();
  json.href = `api/v1/${name}`;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
    if (link.ariaCurrent) document.title = `${link.textContent} · gpupipe`;
  }
  refresh();
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

/** @param {string} [choice] Without one, that of last time, or else the system's. */
function setTheme(choice) {
  try {
    if (choice) localStorage.setItem("theme", choice);
    choice ??= localStorage.getItem("theme");
  } catch {
    // Storage is turned off, so the choice lasts until the page is closed.
  }
  const isDark = choice ? choice === "dark" : prefersDark.matches;
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  theme.textContent = isDark ? "Light" : "Dark";
  draw();
}

theme.addEventListener("click", () => setTheme(theme.textContent.toLowerCase()));
prefersDark.addEventListener("change", () => setTheme());
document.addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("hashchange", navigate);
addEventListener("resize", draw);
setTheme();
navigate();
