// The images, text and histograms that a job has logged, each with a slider for the step.

import { address, api, report, request } from "../lib/api.js";
import { $, h, on, render } from "../lib/dom.js";
import { count, number } from "../lib/format.js";
import { allInUrl, keepInUrl } from "../lib/url.js";
import { badge, card, empty, minor } from "../lib/widgets.js";

const MOST_SERIES = 60;

// Steps by name, each as STEP:NAME in the address. Without one, a series follows its last.
const chosen = new Map(
  allInUrl("media").map((pair) => [pair.slice(pair.indexOf(":") + 1), Number.parseInt(pair, 10)]),
);
const loaded = new Map(); // by name: the step and the content that were last fetched
let shown = { job: null, series: [] };

const stepOf = ({ name, steps }) =>
  steps.includes(chosen.get(name)) ? chosen.get(name) : steps.at(-1);
const itemRoute = () => `/jobs/${shown.job.id}/media/item`;

export async function showMedia(job) {
  shown = { job, series: (await api(`/jobs/${job.id}/media`)).items };
  await Promise.all(shown.series.slice(0, MOST_SERIES).map(load));
  draw();
}

async function load(series) {
  const { name, kind } = series;
  const step = stepOf(series);
  if (kind === "image" || loaded.get(name)?.step === step) return;
  const response = await request(itemRoute(), { query: { name, step } });
  const content = await (kind === "text" ? response.text() : response.json());
  if (step === stepOf(series)) loaded.set(name, { step, kind, content });
}

function draw() {
  const { series } = shown;
  const help = h(
    "p",
    "Give ",
    h("code", "step.log"),
    " a string, a ",
    h("code", "surefoot.Image"),
    " or a ",
    h("code", "surefoot.Histogram"),
    ".",
  );
  render(
    $("#panel-media"),
    series.length
      ? h("div.charts", series.slice(0, MOST_SERIES).map(panel))
      : h("div.card", empty("None yet", help)),
    series.length > MOST_SERIES &&
      minor(`The first ${MOST_SERIES}; the TensorBoard export has all ${count(series.length)}.`),
  );
}

function panel(series) {
  const { name, kind, steps } = series;
  const step = stepOf(series);
  const slider = h("input", {
    type: "range",
    max: steps.length - 1,
    value: steps.indexOf(step),
    "data-series": name,
    "aria-label": `Step of ${name}`,
    "aria-valuetext": `step ${step}`,
  });
  const image = () =>
    h("img", { src: address(itemRoute(), { name, step }), alt: `${name} at step ${step}` });
  const body = h("div.media", kind === "image" ? image() : fetched(name), slider);
  const undone = shown.job.steps_redone > 0 && step > shown.job.step && badge("undone", "none");
  const made = card(name, body, [h("span.muted", `step ${count(step)}`), undone]);
  made.dataset.key = `=${name}`;
  return made;
}

function fetched(name) {
  const { kind, content } = loaded.get(name) ?? {};
  return kind === "histogram" ? histogram(content) : h("pre", { tabindex: 0 }, content);
}

function histogram({ edges, counts, not_finite }) {
  const most = Math.max(1, ...counts);
  const column = (n, at) =>
    h("span", {
      style: `height: ${((100 * n) / most).toFixed(1)}%`,
      title: `${count(n)} from ${number(edges[at])} to ${number(edges[at + 1])}`,
    });
  return h(
    "div",
    h("div.histogram", counts.map(column)),
    h(
      "div.range.muted",
      h("span", number(edges[0])),
      not_finite > 0 && h("span.warn", `${count(not_finite)} not finite`),
      h("span", number(edges.at(-1))),
    ),
  );
}

on(document, "input", "[data-series]", ({ dataset, valueAsNumber }) => {
  const series = shown.series.find(({ name }) => name === dataset.series);
  if (valueAsNumber === series.steps.length - 1) chosen.delete(series.name);
  else chosen.set(series.name, series.steps[valueAsNumber]);
  load(series).then(draw, report);
});
on(document, "change", "[data-series]", () =>
  keepInUrl({ media: [...chosen].map(([name, step]) => `${step}:${name}`) }),
);
