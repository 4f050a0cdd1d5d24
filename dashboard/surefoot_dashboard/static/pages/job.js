// One job, live.

import { Charts } from "../charts/grid.js";
import { plotly } from "../charts/plot.js";
import { retell } from "../job/history.js";
import { Logs } from "../job/logs.js";
import { showMedia } from "../job/media.js";
import { showEvents, showFiles, showSpec } from "../job/records.js";
import { showStacks } from "../job/stacks.js";
import { handleActions, showSummary } from "../job/summary.js";
import { Timeline } from "../job/timeline.js";
import { showSpeedup, showWorkers } from "../job/workers.js";
import { api } from "../lib/api.js";
import { $, on } from "../lib/dom.js";
import { origin } from "../lib/jobs.js";
import { follow, Refresher } from "../lib/live.js";
import { keepInUrl } from "../lib/url.js";

const EVENTS_PER_PAGE = 200;

const events = [];
let job;
let story = retell(events);
let stream;
let eventsShown = EVENTS_PER_PAGE;

const charts = new Charts(() => timeline.show(job, story));
const timeline = new Timeline(charts);
const logs = new Logs();
const tabs = [...document.querySelectorAll("[role=tab]")];
const openTab = () => tabs.find(({ dataset }) => `#${dataset.tab}` === location.hash) ?? tabs[0];
const fetching = (name, show) =>
  new Refresher(() => openTab().dataset.tab === name && show(job), 5);
const speedup = fetching("workers", showSpeedup);
const media = fetching("media", showMedia);
const files = fetching("files", showFiles);
const spec = fetching("spec", showSpec);

/** With `opened`, the user has just come to the tab. */
function show(opened = false) {
  showSummary(job);
  const name = openTab().dataset.tab;
  if (name === "metrics") {
    charts.sources = [{ job, label: job.name, colour: "series-0" }];
    charts.failures = story.failures.map(({ step, time }) => ({ step, time: time - origin(job) }));
    charts.refresher[opened ? "now" : "soon"]();
  }
  if (name === "workers") showWorkers(job, story);
  if (name === "workers") showStacks(events);
  if (name === "events") showEvents(events, eventsShown);
  if (name === "logs") logs.show(job, story);
  else logs.hide();
  if (opened) ({ media, workers: speedup, files, spec })[name]?.now();
}

function switchTab() {
  for (const tab of tabs) {
    const open = tab === openTab();
    tab.ariaSelected = open;
    tab.tabIndex = open ? 0 : -1;
    $(`#panel-${tab.dataset.tab}`).hidden = !open;
  }
  if (job) show(true);
}

function choose(tab) {
  history.replaceState(null, "", `#${tab.dataset.tab}`);
  tab.focus();
  switchTab();
}

on(document, "click", "[role=tab]", choose);
on(document, "keydown", "[role=tab]", (tab, { key }) => {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (move) choose(tabs.at((tabs.indexOf(tab) + move) % tabs.length));
});
on(document, "click", "[data-more]", () => {
  eventsShown += 5 * EVENTS_PER_PAGE;
  show();
});
$("#event-kind").addEventListener("change", ({ target }) => {
  keepInUrl({ kind: target.value });
  show();
});
addEventListener("hashchange", switchTab);
handleActions(
  () => job,
  () => stream.restart(),
);

// A long history comes in many messages, which are taken in together.
const reteller = new Refresher(() => {
  story = retell(events);
  show(true);
});

new Refresher(async () => {
  job = await api(`/jobs/${encodeURIComponent($("main").dataset.reference)}`);
  // A name may come to be shared.
  history.replaceState(null, "", `/jobs/${job.id}${location.search}${location.hash}`);
  $("#content").hidden = false;
  switchTab();
  const handlers = {
    job(fresh) {
      job = fresh;
      show();
    },
    events(more) {
      events.push(...more);
      reteller.soon();
    },
  };
  stream = follow(job.id, { include: "events" }, handlers);
}).now();
plotly();
