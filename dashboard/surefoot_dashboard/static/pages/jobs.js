// The list of jobs.

import { api } from "../lib/api.js";
import { $, debounced, h, offerFilter, on, render } from "../lib/dom.js";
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
import { Pager } from "../lib/pager.js";
import { allInUrl, inUrl, keepInUrl } from "../lib/url.js";
import { empty, jobLink, minor, table, when } from "../lib/widgets.js";

const NEWEST_FIRST = "-created_at";

const { caller } = document.body.dataset;
const input = (name) => $(`#filters [name=${name}]`);
const states = [...document.querySelectorAll("[name=state]")];
const ticked = new Set(allInUrl("tick").slice(0, MOST_COMPARED));
const pager = new Pager($("#jobs"), () => list.now());
let page;

function filters() {
  const state = states.find(({ checked }) => checked).value;
  return {
    search: input("search").value.trim() || null,
    state: state === "all" ? null : state,
    owner: input("owner").value || null,
  };
}

function sorted() {
  const known = columns.some(({ sort }) => sort && [sort, `-${sort}`].includes(inUrl("sort")));
  return known ? inUrl("sort") : NEWEST_FIRST;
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
  { title: "Loss", style: "number", cell: (job) => number(latest(job, job.loss_name)) },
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
  if (Object.values(filters()).some(Boolean))
    return empty("No job matches", h("p", "Try another search, state or owner."));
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
  const { first, items, total } = page;
  const footer = h(
    "footer",
    h("span.muted", `${count(first + 1)}–${count(first + items.length)} of ${count(total)}`),
    pager.buttons(page),
  );
  const rows = table(columns, items, { key: ({ id }) => id, sorted: sorted(), stacks: true });
  render($("#jobs"), items.length ? h("div.card", rows, footer) : nothing());
  $("#compare").disabled = !ticked.size;
  $("#untick").hidden = !ticked.size;
  render($("#compare"), ticked.size ? `Compare ${ticked.size}` : "Compare");
}

function showOwners(owners) {
  offerFilter(input("owner"), "All owners", new Set([caller, ...owners]), inUrl("owner"));
  input("mine").checked = input("owner").value === caller;
}

async function untickDeleted() {
  const asked = [...ticked];
  if (!asked.length) return;
  const { items } = await api("/jobs", { query: { id: asked } });
  const deleted = asked.filter((id) => !items.some((job) => job.id === id));
  if (deleted.length) setTicks(deleted, false);
}

function setTicks(ids, checked) {
  for (const id of ids) ticked[checked ? "add" : "delete"](id);
  keepInUrl({ tick: [...ticked] });
  if (page) show();
}

const list = new Refresher(async () => {
  const { state, ...rest } = filters();
  const states = state === "running" ? ["starting", "running"] : state;
  const query = { ...rest, state: states, sort: sorted(), ...pager.query };
  const [found] = await Promise.all([api("/jobs", { query }), untickDeleted()]);
  if (query.offset !== pager.query.offset || pager.overshot(found)) return;
  page = { ...found, first: query.offset };
  show();
}, 2);

function filter() {
  keepInUrl(filters());
  input("mine").checked = input("owner").value === caller;
  pager.turnTo(1);
}

input("search").addEventListener("input", debounced(filter));
input("mine").addEventListener("change", ({ target }) => {
  input("owner").value = target.checked ? caller : "";
  filter();
});
on($("#filters"), "change", "[name=state], [name=owner]", filter);
on($("#jobs"), "click", "[data-sort]", ({ dataset: { sort } }) => {
  keepInUrl({ sort: sort !== NEWEST_FIRST && sort });
  pager.turnTo(1);
});
on($("#jobs"), "change", "[type=checkbox]", ({ checked, value }) => setTicks([value], checked));
$("#untick").addEventListener("click", () => setTicks([...ticked], false));
$("#compare").addEventListener("click", () => location.assign(compareLink([...ticked])));

input("search").value = inUrl("search") ?? "";
(states.find(({ value }) => value === inUrl("state")) ?? states[0]).checked = true;
showOwners([]);
list.now();
new Refresher(async () => showOwners((await api("/owners")).items), 30).now();
