// One sweep: its best trial, the curves, and every trial.

import { plotly } from "../charts/plot.js";
import { TrialCharts } from "../charts/trials.js";
import { api, report, resolved } from "../lib/api.js";
import { $, h, on, render } from "../lib/dom.js";
import { count, number, numberAmong, param } from "../lib/format.js";
import { compareLink, mayChange } from "../lib/jobs.js";
import { stringify } from "../lib/json.js";
import { Refresher } from "../lib/live.js";
import { aim, bestSoFar, drawn, inTheRunning, trialProgress, trialsOver } from "../lib/sweeps.js";
import {
  action,
  ask,
  badge,
  card,
  empty,
  facts,
  figure,
  jobLink,
  minor,
  table,
  when,
} from "../lib/widgets.js";

const charts = new TrialCharts();
let path = `/sweeps/${encodeURIComponent($("main").dataset.reference)}`;
let charted = null;

function ranked({ trials, spec, best }) {
  const sign = spec.search.goal === "maximize" ? -1 : 1;
  const tier = (trial) => (trial.number === best?.number ? 0 : inTheRunning(trial) ? 1 : 2);
  const score = ({ value }) => (typeof value === "number" ? sign * value : Number.MAX_VALUE);
  return trials.toSorted((a, b) => tier(a) - tier(b) || score(a) - score(b));
}

const trialLink = ({ number, job_id }) =>
  job_id ? jobLink(job_id, `Trial ${number}`) : `Trial ${number}`;

function showSummary(sweep, trials) {
  const { name, state, best, spec } = sweep;
  document.title = `${name} (${state}) · Surefoot`;
  render(
    $("#title"),
    h("h1", h("span.name", name), badge(state)),
    h("p", sweep.reason),
    minor(h("code", sweep.id), ` · submitted by ${sweep.owner}, `, when(sweep.created_at)),
  );
  const leaders = trials
    .filter(inTheRunning)
    .flatMap(({ job_id }) => job_id ?? [])
    .slice(0, 5);
  render(
    $("#actions"),
    leaders.length > 1 &&
      h(
        "a.button",
        { href: compareLink(leaders), "data-key": "compare" },
        `Compare the best ${leaders.length}`,
      ),
    mayChange(sweep) && [
      state === "cancelled" && action("resume", "Resume"),
      state === "running"
        ? action("cancel", "Cancel", "risky")
        : action("delete", "Delete", "risky"),
    ],
  );
  render(
    $("#figures"),
    figure(
      "Trials done",
      [count(trialsOver(sweep)), h("small", ` / ${count(sweep.total_trials)}`)],
      trialProgress(sweep),
    ),
    figure("Best", number(best?.value), minor(aim(sweep), bestSoFar(sweep))),
    figure(
      "Method",
      spec.search.method,
      minor(
        `${count(spec.search.parallel)} at a time${spec.search.early_stopping ? ", stopping poor ones early" : ""}`,
      ),
    ),
    figure("GPU-hours", number(sweep.gpu_seconds / 3600, 3)),
  );
  const params = Object.entries(best?.params ?? {}).map(([key, value]) => [
    key,
    h("code", param(value)),
  ]);
  render(
    $("#best"),
    best && card("Best trial", facts(params), [badge(best.state), trialLink(best)]),
  );
}

function showTrials({ spec, best }, trials) {
  const value = (name) => (trial) =>
    h("code.value", { title: param(trial.params[name]) }, drawn(trial.params[name]));
  const result = numberAmong(trials.map((trial) => trial.value));
  const columns = [
    {
      title: "Trial",
      cell: (trial) => [trialLink(trial), trial.number === best?.number && badge("best", "queued")],
    },
    {
      title: spec.search.metric,
      style: "number",
      cell: (trial) => h("strong", result(trial.value)),
    },
    ...Object.keys(spec.search.params).map((name) => ({
      title: name,
      style: "param",
      cell: value(name),
    })),
    { title: "Steps", style: "number", cell: ({ step }) => count(step) },
    {
      title: "State",
      style: "reason",
      cell: ({ state, reason }) => [badge(state), h("div.minor", { title: reason }, reason)],
    },
  ];
  const rows = table(columns, trials, { key: (trial) => `trial ${trial.number}` });
  render(
    $("#trials"),
    trials.length
      ? card("Trials", rows, h("span.muted", "The best comes first, and those that failed last"))
      : empty("No trial has started yet"),
  );
}

const loader = new Refresher(async () => {
  const sweep = await api(path);
  path = `/sweeps/${sweep.id}`;
  const trials = ranked(sweep);
  $("#content").hidden = false;
  showSummary(sweep, trials);
  showTrials(sweep, trials);
  const stamp = stringify(sweep.trials);
  if (stamp === charted) return;
  await charts.show(sweep, trials, (await api(`${path}/curves`)).items);
  charted = stamp;
}, 2);

on(document, "click", "[data-action]", ({ dataset: { action: name } }) => {
  const post = () => api(`${path}/${name}`, { method: "POST" }).then(() => loader.now());
  const remove = () => api(path, { method: "DELETE" }).then(() => location.assign("/sweeps"));
  resolved();
  if (name === "resume") post().catch(report);
  else ask($(`dialog#${name}`), name === "delete" ? remove : post);
});
loader.now();
plotly();
