// A sweep's two charts: every trial's curve, and the result against a param.

import { $, offer, render, say } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { stringify } from "../lib/json.js";
import { drawn, inTheRunning } from "../lib/sweeps.js";
import { inUrl, keepInUrl, rangeInUrl } from "../lib/url.js";
import {
  brokenMarks,
  caveats,
  drawable,
  extent,
  toLine,
  traces,
  valuesAt,
  xAxis,
  yAxis,
} from "./lines.js";
import { axis, colour, Plot, plain } from "./plot.js";

const MOST_CURVES = 60;
const MOST_EXPLAINED = 8;

/** `ranked` holds the trials, the best first. */
export class TrialCharts {
  #sweep;
  #ranked = [];
  #lines = [];
  #zoom = rangeInUrl("steps");
  #log = $("#curves input");
  #param = $("#effect select");
  #curves = new Plot($("#curves .plot"), {
    build: (width) => this.#buildCurves(width),
    zoom: (range) => {
      this.#zoom = range;
      keepInUrl({ steps: range });
      this.#curves.draw();
    },
    explain: (x, _, xPerPixel) => valuesAt(this.#lines.slice(0, MOST_EXPLAINED), x, xPerPixel),
  });
  #effect = new Plot($("#effect .plot"), { build: () => this.#buildEffect() });

  constructor() {
    this.#log.checked = inUrl("log");
    for (const control of [this.#log, this.#param]) {
      control.onchange = () => {
        keepInUrl({ log: this.#log.checked, param: this.#param.value });
        this.#draw();
      };
    }
  }

  async show(sweep, ranked, curves) {
    [this.#sweep, this.#ranked] = [sweep, ranked];
    const { metric, params } = sweep.spec.search;
    const byNumber = new Map(curves.map((curve) => [curve.number, curve]));
    const plotted = ranked.filter((trial) => byNumber.has(trial.number));
    this.#lines = plotted.slice(0, MOST_CURVES).map((trial) => {
      const best = trial.number === sweep.best?.number;
      const source = {
        label: `Trial ${trial.number}`,
        colour: this.#tone(trial),
        width: best ? 2.5 : 1.2,
        opacity: best ? 1 : 0.55,
      };
      return toLine(source, byNumber.get(trial.number), "step");
    });
    $("#plots").hidden = !plotted.length;
    const titles = {
      curves: `${metric} by step${plotted.length > MOST_CURVES ? `, for the best ${MOST_CURVES}` : ""}`,
      effect: `${metric} against`,
    };
    for (const [id, title] of Object.entries(titles)) {
      render($(`#${id} h2`), title);
      $(`#${id} .plot`).ariaLabel = `Chart of ${title}`;
    }
    offer(
      this.#param,
      Object.keys(params).map((name) => [name, name]),
    );
    if (Object.hasOwn(params, inUrl("param"))) this.#param.value = inUrl("param");
    await this.#draw();
  }

  #draw() {
    say($("#curves [data-note]"), caveats(this.#lines, this.#log.checked));
    return Promise.all([this.#curves.draw(), this.#effect.draw()]);
  }

  #tone(trial) {
    if (trial.number === this.#sweep.best?.number) return "series-1";
    return ["stopped", "failed", "cancelled"].includes(trial.state) ? "faint" : "series-0";
  }

  #buildCurves(width) {
    const lines = this.#lines;
    const broken = brokenMarks(lines, 2);
    return {
      traces: [...lines.toReversed().flatMap((line) => traces(line)), ...broken.marks],
      layout: {
        xaxis: xAxis("step", this.#zoom ?? extent(lines), width),
        yaxis: yAxis(lines, { log: this.#log.checked }),
        ...broken.layout,
      },
    };
  }

  #buildEffect() {
    const name = this.#param.value;
    const space = this.#sweep.spec.search.params[name];
    const trials = this.#ranked.filter(({ value }) => value !== null && drawable(value)).reverse();
    const listed = Array.isArray(space) && space.map((choice) => stringify(choice));
    const place = (value) => (listed ? listed.indexOf(stringify(value)) : Number(value));
    const ticks = listed && {
      tickvals: [...space.keys()],
      ticktext: space.map((choice) => plain(drawn(choice).slice(0, 20))),
      range: [-0.5, space.length - 0.5],
    };
    const typical = trials.map(({ value }) => ({ y: value }));
    const trace = {
      x: trials.map(({ params }) => place(params[name])),
      y: trials.map(({ value }) => value),
      text: trials.map((t) =>
        plain(
          `Trial ${t.number}${inTheRunning(t) ? "" : ` (${t.state})`}: ${number(t.value)} at ${drawn(t.params[name]).slice(0, 60)}`,
        ),
      ),
      hoverinfo: "text",
      mode: "markers",
      marker: { size: 10, opacity: 0.85, color: trials.map((trial) => colour(this.#tone(trial))) },
    };
    const layout = {
      hovermode: "closest",
      xaxis: axis({
        type: space.log ? "log" : "linear",
        tickformat: ".4~g",
        nticks: 6,
        tickangle: 0,
        ...ticks,
      }),
      yaxis: yAxis([{ typical, points: typical }], { log: this.#log.checked }),
    };
    return { traces: [trace], layout };
  }
}
