// Several jobs' curves on one chart, with what differs between their specs and code.

import { Charts, isSystem, ordered } from "../charts/grid.js";
import { plotly } from "../charts/plot.js";
import { api } from "../lib/api.js";
import { $, debounced, h, on, render } from "../lib/dom.js";
import { counted, numberAmong, param } from "../lib/format.js";
import { flatten, latest, MOST_COMPARED, mayChange, stateBadge, steps } from "../lib/jobs.js";
import { stringify } from "../lib/json.js";
import { Refresher } from "../lib/live.js";
import { allInUrl, keepInUrl } from "../lib/url.js";
import { badge, empty, jobLink, minor, swatch, table } from "../lib/widgets.js";

const COLOURS = 10;
const MOST_METRICS = 4;
const MOST_FILES = 5;

const charts = new Charts();
const entries = []; // {id, slot, job, code, hidden, refusal}; a job keeps its slot and its colour
const search = $("#picker input");
const choices = $("#picker .choices");

function add(id) {
  if (entries.length >= MOST_COMPARED || entries.some((entry) => entry.id === id)) return;
  let slot = 0;
  while (entries.some((entry) => entry.slot === slot)) slot++;
  entries.push({
    id,
    slot,
    colour: `series-${slot % COLOURS}`,
    hidden: allInUrl("hide").includes(id),
  });
}

/** Params under their own names, then the rest of the spec. */
function settings({ spec }) {
  const { name: _, params, ...rest } = spec;
  return new Map([...flatten(params), ...flatten(rest, "spec.")]);
}

/** A column for each key whose value differs. `valuesOf(entry)` gives a map. */
function differences(found, valuesOf, show) {
  const all = new Map(found.map((entry) => [entry, valuesOf(entry)]));
  const names = new Set([...all.values()].flatMap((values) => [...values.keys()]));
  const values = (name) => new Set(found.map((entry) => stringify(all.get(entry).get(name))));
  const cell = (name, entry) => {
    const text = show(all.get(entry).get(name));
    return h("code.value", { title: text }, text);
  };
  return [...names]
    .filter((name) => values(name).size > 1)
    .map((name) => ({ title: name, style: "param", cell: (entry) => cell(name, entry) }));
}

function summary(jobs, inSpecs, inCode) {
  if (jobs.length < 2) return "Add another job to see how they differ.";
  const masked = jobs.some((job) => !mayChange(job) && Object.keys(job.spec.env).length);
  const files = inCode?.length;
  return [
    inSpecs.length || files ? "Shaded columns are what differs." : "These jobs have the same spec.",
    masked && "Values under env are hidden from you, and may differ.",
    !inCode && "Their code has not been compared.",
    files === 0 && "Their code is the same.",
    files > 0 && `Their code differs, in ${counted(files, "file")}.`,
  ]
    .filter(Boolean)
    .join(" ");
}

function show() {
  const found = entries.filter(({ job }) => job);
  const jobs = found.map(({ job }) => job);
  const inSpecs = differences(found, ({ job }) => settings(job), param);
  const inCode = found.every(({ code }) => code)
    ? differences(
        found,
        ({ code }) => code,
        (fingerprint) => fingerprint ?? "absent",
      )
    : null;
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
    ...inSpecs,
    ...(inCode ?? []).slice(0, MOST_FILES),
    ...metrics.slice(0, MOST_METRICS).map((name) => {
      const shown = numberAmong(jobs.map((job) => latest(job, name)));
      return { title: name, style: "number", cell: ({ job }) => shown(latest(job, name)) };
    }),
    { title: "", style: "number", cell: remove },
  ];
  render(
    $("#compared"),
    entries
      .filter(({ refusal }) => refusal)
      .map((entry) => h("p.notice.bad", entry.refusal, " ", remove(entry))),
    found.length > 0 &&
      h(
        "div.card",
        table(columns, found, { key: ({ id }) => id }),
        h("footer", h("span.muted", summary(jobs, inSpecs, inCode))),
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

async function open(entry) {
  try {
    entry.job = await api(`/jobs/${encodeURIComponent(entry.id)}`);
    code.now();
  } catch (error) {
    if (![404, 409].includes(error.status)) throw error;
    entry.refusal = error.message;
  }
}

async function update(known) {
  if (!known.length) return;
  const { items } = await api("/jobs", { query: { id: known.map(({ job }) => job.id) } });
  for (const entry of known) {
    const { id, name } = entry.job;
    entry.job = items.find((job) => job.id === id);
    if (!entry.job) entry.refusal = `${name} (${id}) has been deleted.`;
  }
}

const loader = new Refresher(async () => {
  const added = entries.filter(({ job, refusal }) => !job && !refusal);
  await Promise.all([update(entries.filter(({ job }) => job)), ...added.map(open)]);
  show();
  charts.refresher[added.length ? "now" : "soon"]();
}, 2);

// Apart from the rest, as it needs the storage.
const code = new Refresher(async () => {
  for (const entry of entries.filter(({ job, code }) => job && !code)) {
    const listed = await api(`/jobs/${entry.job?.id ?? entry.id}/code`).catch((error) => {
      if (error.status !== 404) throw error;
    });
    entry.code = listed && new Map(listed.items.map((file) => [file.path, file.fingerprint]));
  }
  show();
});

function changed() {
  const ids = (some) => some.map(({ id }) => id);
  keepInUrl({ job: ids(entries), hide: ids(entries.filter(({ hidden }) => hidden)) });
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

allInUrl("job").forEach(add);
loader.now();
plotly();
