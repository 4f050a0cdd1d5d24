// Several jobs' curves on one chart, with what differs between their specs.

import { Charts, isSystem, ordered } from "../charts/grid.js";
import { plotly } from "../charts/plot.js";
import { api } from "../lib/api.js";
import { $, debounced, h, on, render } from "../lib/dom.js";
import { number, param } from "../lib/format.js";
import { compareLink, flatten, latest, MOST_COMPARED, stateBadge, steps } from "../lib/jobs.js";
import { Refresher } from "../lib/live.js";
import { badge, empty, jobLink, minor, swatch, table } from "../lib/widgets.js";

const COLOURS = 10;
const MOST_METRICS = 4;

const charts = new Charts();
const entries = []; // {id, slot, job, hidden, refusal}; a job keeps its slot, and so its colour
const search = $("#picker input");
const choices = $("#picker .choices");

function add(id) {
  if (entries.length >= MOST_COMPARED || entries.some((entry) => entry.id === id)) return;
  let slot = 0;
  while (entries.some((entry) => entry.slot === slot)) slot++;
  entries.push({ id, slot, colour: `series-${slot % COLOURS}` });
}

/** Params under their own names, then the rest of the spec. */
function settings({ spec }) {
  const { name: _, params, ...rest } = spec;
  return new Map([...flatten(params), ...flatten(rest, "spec.")]);
}

function differences(jobs) {
  const all = new Map(jobs.map((job) => [job, settings(job)]));
  const names = new Set([...all.values()].flatMap((found) => [...found.keys()]));
  const values = (name) => new Set(jobs.map((job) => JSON.stringify(all.get(job).get(name))));
  const cell = (name, job) => {
    const text = param(all.get(job).get(name));
    return h("code.value", { title: text }, text);
  };
  return [...names]
    .filter((name) => values(name).size > 1)
    .map((name) => ({ title: name, style: "param", cell: ({ job }) => cell(name, job) }));
}

function show() {
  const found = entries.filter(({ job }) => job);
  const jobs = found.map(({ job }) => job);
  const differing = differences(jobs);
  const metrics = ordered(jobs.flatMap((job) => Object.keys(job.latest))).filter(
    (name) => !isSystem(name),
  );
  const toggle = ({ id, job, hidden, colour }) =>
    h(
      "label.inline",
      h("input", {
        type: "checkbox",
        value: id,
        checked: !hidden,
        "aria-label": `Show ${job.name}`,
      }),
      swatch(colour),
    );
  const remove = ({ id, job }) =>
    h(
      "button.quiet",
      { type: "button", "data-remove": id, "aria-label": `Remove ${job?.name ?? id}` },
      "Remove",
    );
  const columns = [
    { title: "", style: "tick", cell: toggle },
    {
      title: "Job",
      cell: ({ job, slot }) => [
        jobLink(job.id, job.name),
        minor(h("code", job.id), slot >= COLOURS && " (dotted)"),
      ],
    },
    { title: "State", cell: ({ job }) => [stateBadge(job), minor(steps(job))] },
    ...differing,
    ...metrics.slice(0, MOST_METRICS).map((name) => ({
      title: name,
      style: "number",
      cell: ({ job }) => number(latest(job, name)),
    })),
    { title: "", style: "number", cell: remove },
  ];
  const note =
    jobs.length < 2
      ? "Add another job to see how they differ."
      : differing.length
        ? "Shaded columns are what differs between the specs."
        : "These jobs have the same spec.";
  render(
    $("#compared"),
    entries
      .filter(({ refusal }) => refusal)
      .map((entry) => h("p.notice.bad", entry.refusal, " ", remove(entry))),
    found.length > 0 &&
      h(
        "div.card",
        table(columns, found, { key: ({ id }) => id }),
        h("footer", h("span.muted", note)),
      ),
    !entries.length &&
      empty(
        "Nothing to compare yet",
        h(
          "p",
          "Add jobs with the box above, or tick them in the ",
          h("a", { href: "/" }, "list of jobs"),
          ".",
        ),
      ),
  );
  const label = (job) =>
    jobs.filter(({ name }) => name === job.name)[1]
      ? `${job.name} (${job.id.slice(0, 6)})`
      : job.name;
  charts.sources = found
    .filter(({ hidden }) => !hidden)
    .map(({ job, slot, colour }) => ({
      job,
      label: label(job),
      colour,
      dash: slot >= COLOURS ? "dot" : "solid",
    }));
}

const loader = new Refresher(async () => {
  const first = entries.some(({ job, refusal }) => !job && !refusal);
  const load = async (entry) => {
    try {
      entry.job = await api(`/jobs/${encodeURIComponent(entry.job?.id ?? entry.id)}`);
    } catch (error) {
      if (![404, 409].includes(error.status)) throw error;
      Object.assign(entry, { job: null, refusal: error.message });
    }
  };
  await Promise.all(
    entries.filter(({ job, refusal }) => !refusal && job?.state !== "succeeded").map(load),
  );
  show();
  charts.refresher[first ? "now" : "soon"]();
}, 2);

function changed() {
  history.replaceState(null, "", compareLink(entries.map(({ id }) => id)));
  show();
  charts.refresher.now();
  loader.now();
}

const picker = new Refresher(async () => {
  const query = { search: search.value.trim(), limit: 8 + entries.length };
  const { items } = await api("/jobs", { query });
  const others = items.filter((job) => !entries.some(({ id }) => id === job.id)).slice(0, 8);
  const choice = (job) =>
    h(
      "button.quiet",
      { type: "button", "data-add": job.id, "data-key": job.id },
      h("span.name", job.name),
      h("code.muted", job.id),
      badge(job.state),
    );
  if (entries.length >= MOST_COMPARED)
    render(choices, h("p.muted", `At most ${MOST_COMPARED} jobs can be compared.`));
  else render(choices, others.length ? others.map(choice) : h("p.muted", "No other job matches."));
  choices.hidden = !$("#picker").contains(document.activeElement);
});

function closePicker({ target, key }) {
  if (key === "Escape" || !target.closest("#picker")) choices.hidden = true;
}

search.addEventListener("focus", () => picker.now());
search.addEventListener(
  "input",
  debounced(() => picker.now()),
);
for (const type of ["pointerdown", "keyup"]) document.addEventListener(type, closePicker);
on(choices, "click", "[data-add]", ({ dataset }) => {
  add(dataset.add);
  search.focus();
  changed();
});
on($("#compared"), "click", "[data-remove]", ({ dataset }) => {
  entries.splice(
    entries.findIndex(({ id }) => id === dataset.remove),
    1,
  );
  changed();
});
on($("#compared"), "change", "[type=checkbox]", ({ value, checked }) => {
  entries.find(({ id }) => id === value).hidden = !checked;
  changed();
});

new URLSearchParams(location.search).getAll("job").forEach(add);
loader.now();
plotly();
