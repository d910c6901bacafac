// Shows the view that the URL's fragment names, and refreshes that view's data.

import * as cardinality from "./cardinality.js";
import { get } from "./dom.js";
import * as fleet from "./fleet.js";
import * as pipeline from "./pipeline.js";
import * as tenants from "./tenants.js";

/** The views, by name. Each has `show(main, data, address)`, where the address is what follows "?" in the fragment. */
const VIEWS = new Map(Object.entries({ fleet, tenants, cardinality, pipeline }));
/** The shortest time between refreshes, in milliseconds. */
const PERIOD = 2000;

const main = document.querySelector("main");
const [live, simulated, json, theme] = ["live", "simulated", "json", "theme"].map((id) => document.getElementById(id));
/** The view on the screen, and its last data. */
let shown = { name: "", data: null };
/** Counts the refreshes, so that a slow answer never replaces a newer one. */
let latestRefresh = 0;
let timer;

/** Parses the URL's fragment into a view's name and that view's parameters. */
function route() {
  const [, name, query] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  return { name: VIEWS.has(name) ? name : "fleet", address: new URLSearchParams(query) };
}

/** Draws the current view again from its last data. */
function draw() {
  const { name, address } = route();
  if (shown.name === name && shown.data) VIEWS.get(name).show(main, shown.data, address);
}

/** Fetches and draws the current view's data, and schedules the next refresh. */
async function refresh() {
  clearTimeout(timer);
  const thisRefresh = ++latestRefresh;
  const began = performance.now();
  const { name } = route();
  const data = await get(name).catch(() => null);
  if (thisRefresh !== latestRefresh) return;
  // The slower the answer, as with a large fleet or a slow link, the longer the wait until the next refresh.
  if (!document.hidden) timer = setTimeout(refresh, Math.max(PERIOD, 10 * Math.min(1000, performance.now() - began)));
  document.body.classList.toggle("offline", !data);
  live.textContent = data ? "Live" : "gpupipe does not answer";
  if (!data) return;
  simulated.hidden = !data.simulated;
  shown = { name, data };
  draw();
}

/** Switches to the view that the URL's fragment names. */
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

/**
 * Applies and saves a theme. With no `choice`, applies the saved theme, or else the system's.
 * @param {string} [choice]
 */
function setTheme(choice) {
  try {
    if (choice) localStorage.setItem("theme", choice);
    choice ??= localStorage.getItem("theme");
  } catch {
    // The browser's local storage is turned off, so the chosen theme is applied but not saved.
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
