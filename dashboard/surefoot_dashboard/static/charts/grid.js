// A chart for each metric of one job or several. Only those on the screen are fetched and drawn.

import { $, h, render, say } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { Refresher } from "../lib/live.js";
import { empty } from "../lib/widgets.js";
import { Curves } from "./curves.js";
import { brokenMarks, caveats, extent, toLine, traces, valuesAt, xAxis, yAxis } from "./lines.js";
import { colour, Plot } from "./plot.js";
import { View } from "./view.js";

const MOST_CHARTS = 200;
const NEARBY = 80; // pixels beyond the window's edge
const collator = new Intl.Collator("en", { numeric: true });

export const isSystem = (name) => name.startsWith("sys/");

/** Loss first, and Surefoot's own series last. */
export function ordered(names) {
  const rank = (name) => (name === "loss" ? 0 : isSystem(name) ? 3 : /loss/i.test(name) ? 1 : 2);
  return [...new Set(names)].sort((a, b) => rank(a) - rank(b) || collator.compare(a, b));
}

/** A dotted line across a chart at each place, or none if they would hide the curve. */
export const failureLines = (places) =>
  (places.length > 40 ? [] : places).map((x) => ({
    type: "line",
    x0: x,
    x1: x,
    yref: "paper",
    y0: 0,
    y1: 1,
    line: { color: colour("bad"), width: 1, dash: "dot" },
  }));

function inSight(element) {
  const { top, bottom, width } = element.getBoundingClientRect();
  return width > 0 && bottom >= -NEARBY && top <= innerHeight + NEARBY;
}

export class Charts {
  view = new View();
  curves = new Curves();
  names = [];
  /** Each is {job, label, colour, dash}. */
  sources = [];
  /** Where workers were lost, as {step, time}. */
  failures = [];
  refresher = new Refresher(() => this.#refresh());

  #also;
  #cards = new Map();
  #own = h("div.charts");
  #system = h("div.charts");
  #heading = h("h2.section", { hidden: true }, "Measured by Surefoot");
  #note = h("div");
  #watcher = new IntersectionObserver((entries) => this.#seen(entries), {
    rootMargin: `${NEARBY}px`,
  });

  /** `also()` is awaited at each refresh, for a chart of the page's own. */
  constructor(also = () => {}) {
    this.#also = also;
    $("#charts").append(this.#own, this.#heading, this.#system, this.#note);
    this.view.addEventListener("change", () => this.refresher.now());
  }

  async #refresh() {
    const { sources, view, curves } = this;
    const names = await Promise.all(sources.map(({ job }) => curves.names(job)));
    this.names = ordered(names.flat());
    this.#arrange();
    const own = this.#also();
    const cards = [...this.#cards.values()].filter(({ element }) => inSight(element));
    const shown = cards.map(({ name }) => name);
    const loads = sources.map(({ job }) =>
      curves.load(job, shown, view.axis, view.zoom[view.axis], view.smoothing),
    );
    await Promise.all([own, ...loads]);
    for (const card of cards) {
      await card.show();
      await new Promise((resume) => setTimeout(resume)); // lets clicks and keys through
    }
  }

  #arrange() {
    const { names, view } = this;
    const matching = names.filter((name) => name.toLowerCase().includes(view.filter));
    const own = matching.filter((name) => !isSystem(name));
    const system = matching.filter(isSystem).slice(0, MOST_CHARTS);
    this.#place(this.#own, own.slice(0, MOST_CHARTS));
    this.#place(this.#system, system);
    this.#heading.hidden = !system.length;
    view.controls.hidden = !names.length;
    render(
      this.#note,
      this.sources.length > 0 &&
        !names.length &&
        empty(
          "No metrics yet",
          h("p", "Each value given to ", h("code", "step.log(loss=loss)"), " gets a chart here."),
        ),
      names.length > 0 && !matching.length && empty("No metric's name has that in it"),
      own.length > MOST_CHARTS &&
        empty(`${own.length - MOST_CHARTS} more metrics`, h("p", "Filter by name to see them.")),
    );
  }

  #place(grid, names) {
    const elements = names.map((name) => {
      if (!this.#cards.has(name)) {
        this.#cards.set(name, new Card(name, this));
        this.#watcher.observe(this.#cards.get(name).element);
      }
      return this.#cards.get(name).element;
    });
    const same =
      grid.children.length === names.length && elements.every((e, i) => e === grid.children[i]);
    if (!same) grid.replaceChildren(...elements);
  }

  #seen(entries) {
    if (entries.some(({ isIntersecting }) => isIntersecting)) this.refresher.now();
  }
}

class Card {
  #charts;
  #lines = [];
  #drawnFrom = [];
  #note = h("p.muted", { "data-note": true, hidden: true });
  #last = h("span.last");
  #warning = h("span.badge", { "data-tone": "failed", hidden: true, title: "Triangles mark them" });
  #reset = h("button.quiet", { type: "button", hidden: true }, "Reset zoom");
  #scale = h("button.quiet", { type: "button", title: "Log scale for this chart" }, "log");
  #widen = h("button.quiet.wide-only", { type: "button" }, "wide");
  #plot;

  constructor(name, charts) {
    [this.name, this.#charts] = [name, charts];
    const { view } = charts;
    const area = h("div.plot", { "aria-label": `Chart of ${name}` });
    const tools = h("div.hint.tools", this.#reset, this.#scale, this.#widen);
    const header = h("header", h("h3", { title: name }, name), this.#last, this.#warning, tools);
    this.element = h("section.card.chart", { "data-metric": name }, header, area, this.#note);
    this.#plot = new Plot(area, {
      build: (width) => this.#build(width),
      zoom: (range) => view.zoomTo(view.axis, range),
      explain: (x, _, xPerPixel) => valuesAt(this.#lines, x, xPerPixel),
    });
    this.#reset.onclick = () => {
      view.zoomTo(view.axis, null);
      area.focus();
    };
    this.#scale.onclick = () => view.toggle(view.flipped, name);
    const fit = () => {
      this.#widen.ariaPressed = this.element.classList.toggle("wide", view.wide.has(name));
    };
    this.#widen.onclick = () => {
      view.toggle(view.wide, name);
      fit();
    };
    fit();
  }

  async show() {
    const { view, sources, curves, failures } = this.#charts;
    const log = view.isLog(this.name);
    const zoom = view.zoom[view.axis];
    const found = sources.map(({ job }) => curves.get(job, this.name, view.axis, zoom));
    const settings = [view.axis, view.smoothing, view.trim, log, zoom];
    const inputs = [...settings, failures.length, ...found, ...sources.map(({ colour }) => colour)];
    const before = this.#drawnFrom;
    if (inputs.length === before.length && inputs.every((input, i) => input === before[i])) return;
    this.#drawnFrom = inputs;

    this.#lines = sources.flatMap((source, i) =>
      found[i] ? toLine(source, found[i], view.axis, !isSystem(this.name)) : [],
    );
    say(this.#last, sources.length === 1 && !zoom && number(found[0]?.value.at(-1)));
    say(this.#warning, this.#lines.some(({ broken }) => broken.length) && "NaN or ∞");
    this.#reset.hidden = !zoom;
    this.#scale.ariaPressed = log;
    say(this.#note, caveats(this.#lines, log));
    await this.#plot.draw();
  }

  #build(width) {
    const { view, failures } = this.#charts;
    const lines = this.#lines;
    const broken = brokenMarks(lines, 2);
    const rangemode = isSystem(this.name) ? "tozero" : "normal";
    return {
      traces: [...lines.flatMap((line) => traces(line)), ...broken.marks],
      layout: {
        xaxis: xAxis(view.axis, view.zoom[view.axis] ?? extent(lines), width),
        yaxis: yAxis(lines, { log: view.isLog(this.name), trim: view.trim }, { rangemode }),
        shapes: failureLines(failures.map((failure) => failure[view.axis]).filter(Number.isFinite)),
        ...broken.layout,
      },
    };
  }
}
