// The list of jobs. Its filters and order are in the address, so that a view can be shared.

import { api } from "../lib/api.js";
import { $, debounced, h, on, render } from "../lib/dom.js";
import { count, duration, number } from "../lib/format.js";
import {
  compareLink,
  isFinished,
  latest,
  MOST_COMPARED,
  progress,
  stateBadge,
  steps,
  wantedWorkers,
} from "../lib/jobs.js";
import { Refresher } from "../lib/live.js";
import { empty, handlePager, jobLink, minor, pager, table, when } from "../lib/widgets.js";

const PAGE = 50;

const asked = new URLSearchParams(location.search);
const input = (name) => $(`#filters [name=${name}]`);
const states = [...document.querySelectorAll("[name=state]")];
const ticked = new Set();
let sort = asked.get("sort") ?? "-created_at";
const cursors = [];
let page;

input("search").value = asked.get("search") ?? "";
input("mine").checked = asked.has("mine");
(states.find(({ value }) => value === asked.get("state")) ?? states[0]).checked = true;

function filters() {
  const state = states.find(({ checked }) => checked).value;
  const all = {
    search: input("search").value.trim(),
    state: state !== "all" && state,
    mine: input("mine").checked,
  };
  return Object.fromEntries(Object.entries(all).filter(([, value]) => value));
}

const tick = (job) =>
  h("input", {
    type: "checkbox",
    value: job.id,
    "aria-label": `Compare ${job.name}`,
    checked: ticked.has(job.id),
    disabled: !ticked.has(job.id) && ticked.size >= MOST_COMPARED,
  });

const columns = [
  { title: "", style: "tick", cell: tick },
  {
    title: "Name",
    sort: "name",
    cell: (job) => [jobLink(job.id, job.name), minor(h("code", job.id))],
  },
  {
    title: "State",
    sort: "state",
    style: "reason",
    cell: (job) => [stateBadge(job), h("div.minor", { title: job.reason }, job.reason)],
  },
  { title: "Steps", sort: "step", style: "meter", cell: (job) => [steps(job), progress(job)] },
  {
    title: "Workers",
    style: "number",
    cell: (job) => (isFinished(job) ? null : `${job.workers.length} of ${wantedWorkers(job)}`),
  },
  { title: "Loss", style: "number", cell: (job) => number(latest(job, "loss")) },
  {
    title: "Priority",
    sort: "priority",
    style: "number wide-only",
    cell: (job) => count(job.spec.priority),
  },
  {
    title: "Run time",
    sort: "seconds_run",
    style: "number wide-only",
    cell: (job) => (job.started_at ? duration(Math.round(job.seconds_run)) : null),
  },
  { title: "Owner", sort: "owner", style: "wide-only", cell: (job) => job.owner },
  {
    title: "Submitted",
    sort: "created_at",
    style: "muted wide-only",
    cell: (job) => when(job.created_at),
  },
];

function nothing() {
  if (Object.keys(filters()).length)
    return empty("No job matches", h("p", "Try another search or state."));
  return empty(
    "No jobs yet",
    h(
      "p",
      "Submit one with the button above, or from a terminal: ",
      h("code", "surefoot submit job.yaml"),
    ),
  );
}

function show() {
  const first = cursors.length * PAGE;
  const footer = h(
    "footer",
    h(
      "span.muted",
      `${count(first + 1)}–${count(first + page.items.length)} of ${count(page.total)}`,
    ),
    pager(cursors, page.next),
  );
  const rows = table(columns, page.items, { key: ({ id }) => id, sorted: sort, stacks: true });
  render($("#jobs"), page.items.length ? h("div.card", rows, footer) : nothing());
  $("#compare").disabled = !ticked.size;
  render($("#compare"), ticked.size ? `Compare ${ticked.size}` : "Compare");
}

const list = new Refresher(async () => {
  const { search, state, mine } = filters();
  const query = {
    search,
    state: state === "running" ? ["starting", "running"] : state,
    owner: mine && document.body.dataset.caller,
    sort,
    limit: PAGE,
    cursor: cursors.at(-1),
  };
  page = await api("/jobs", { query });
  if (page.items.length || !cursors.length) return show();
  cursors.pop(); // this page's jobs have gone
  list.now();
}, 2);

function startOver() {
  cursors.length = 0;
  const query = String(
    new URLSearchParams({ ...filters(), ...(sort !== "-created_at" && { sort }) }),
  );
  history.replaceState(null, "", query ? `?${query}` : "/");
  list.now();
}

input("search").addEventListener("input", debounced(startOver));
on($("#filters"), "change", "[name=state], [name=mine]", startOver);
on($("#jobs"), "click", "[data-sort]", ({ dataset }) => {
  sort = dataset.sort;
  startOver();
});
handlePager($("#jobs"), cursors, () => list.now());
on($("#jobs"), "change", "[type=checkbox]", ({ checked, value }) => {
  ticked[checked ? "add" : "delete"](value);
  show();
});
$("#compare").addEventListener("click", () => location.assign(compareLink([...ticked])));
list.now();
