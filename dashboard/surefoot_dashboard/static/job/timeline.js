// A metric, the throughput and a lane for each worker, on one time axis.

import { failureLines, isSystem } from "../charts/grid.js";
import { brokenMarks, caveats, toLine, traces, valuesAt, xAxis, yAxis } from "../charts/lines.js";
import { axis, colour, Plot, plain } from "../charts/plot.js";
import { now } from "../lib/api.js";
import { $, h, offer, render, say } from "../lib/dom.js";
import { count, epoch, moment } from "../lib/format.js";
import { isActive, origin } from "../lib/jobs.js";
import { inUrl, keepInUrl } from "../lib/url.js";

const THROUGHPUT = "sys/samples_per_second";
const MOST_LANES = 48;
const MARKS = new Map([
  ["worker_joined", { label: "joined", glyph: "●", symbol: "circle", tone: "good", size: 11 }],
  ["worker_lost", { label: "lost", glyph: "✖", symbol: "x", tone: "bad", size: 15 }],
  ["worker_stuck", { label: "stuck", glyph: "▲", symbol: "triangle-up", tone: "bad", size: 12 }],
  ["drain", { label: "draining", glyph: "▼", symbol: "triangle-down", tone: "warn", size: 14 }],
  ["worker_left", { label: "left", glyph: "■", symbol: "square", tone: "muted", size: 10 }],
  ["checkpoint", { label: "checkpoint", glyph: "◆", symbol: "diamond", tone: "series-4", size: 9 }],
]);

export class Timeline {
  #element = $("#timeline");
  #choice = $("select", this.#element);
  #area = $(".plot", this.#element);
  #charts;
  #plot;
  #scene = null;

  constructor(charts) {
    this.#charts = charts;
    this.#area.ariaLabel = "Timeline of the job and its workers. The Events tab has it as text.";
    const zoom = (range) => charts.view.zoomTo("time", range);
    this.#plot = new Plot(this.#area, {
      build: (width) => this.#build(width),
      zoom,
      explain: (...place) => this.#explain(...place),
    });
    $("[data-reset]", this.#element).onclick = () => {
      zoom(null);
      this.#area.focus();
    };
    this.#choice.onchange = () => {
      keepInUrl({ timeline: this.#choice.value });
      charts.refresher.now();
    };
  }

  async show(job, history) {
    const { names, curves, view } = this.#charts;
    const own = names.filter((name) => !isSystem(name));
    this.#element.hidden = !history.lanes.length || Boolean(view.filter);
    if (!this.#element.offsetParent) return;
    offer(
      this.#choice,
      own.map((name) => [name, name]),
    );
    this.#choice.hidden = own.length < 2;
    const metric = [inUrl("timeline"), job.loss_name].find((name) => own.includes(name)) ?? own[0];
    this.#choice.value = metric;
    const zoom = view.zoom.time;
    await curves.load(
      job,
      [metric, THROUGHPUT].filter((name) => names.includes(name)),
      "time",
      zoom,
      view.smoothing,
    );

    const panel = (name, label, tone, height, smooth) => {
      const curve = curves.get(job, name, "time", zoom);
      return curve
        ? { label, height, line: toLine({ job, label, colour: tone }, curve, "time", smooth) }
        : [];
    };
    const panels = [
      panel(metric, metric, "series-0", 190, true),
      panel(THROUGHPUT, "samples per second", "series-1", 84, false),
    ].flat();
    this.#scene = arrange(job, history, panels, zoom);
    this.#describe(zoom);
    await this.#plot.draw();
  }

  #describe(zoom) {
    const { rows, height, omitted, panels } = this.#scene;
    const kinds = new Set(rows.flatMap(({ events }) => events.map(({ kind }) => kind)));
    const entry = ([, { label, glyph, tone }]) =>
      h("li", h("span", { style: `color: var(--${tone})` }, glyph), label);
    render($(".key", this.#element), [...MARKS].filter(([kind]) => kinds.has(kind)).map(entry));
    const metric = panels.filter(({ label }) => label === this.#choice.value);
    const notes = [
      omitted > 0 &&
        `${count(omitted)} earlier workers are not shown. Zoom in on their time to see them.`,
      caveats(
        metric.map(({ line }) => line),
        this.#charts.view.log,
      ),
    ];
    say($("[data-note]", this.#element), notes.filter(Boolean).join(" "));
    $("[data-reset]", this.#element).hidden = !zoom;
    this.#area.style.height = `${height + 36}px`;
  }

  #build(width) {
    const { panels, rows, range, laneDomain, rowHeight, start, end, history } = this.#scene;
    const { view } = this.#charts;
    const stops = history.stops.map((time) => time - start);
    const broken = brokenMarks(
      panels.slice(0, 1).map(({ line }) => line),
      4,
      "y2",
    );
    const bars = (from, to, opacity) => {
      const spans = rows
        .map((lane, row) => [row, from(lane), to(lane)])
        .filter(([, begun]) => begun);
      return {
        x: spans.flatMap(([, begun, over]) => [begun - start, (over ?? end) - start, null]),
        y: spans.flatMap(([row]) => [row, row, null]),
        mode: "lines",
        line: { color: colour("series-0"), width: rowHeight * 0.4 },
        opacity,
      };
    };
    const layout = {
      xaxis: { ...xAxis("time", range, width), anchor: "y" },
      yaxis: axis({
        domain: laneDomain,
        range: [rows.length - 0.5, -0.5],
        tickvals: rows.map((_, row) => row),
        ticktext: rows.map(({ id }) => `${plain(id)} `),
        showgrid: false,
      }),
      shapes: failureLines(history.failures.map(({ time }) => time - start)),
      annotations: panels.map(({ label, domain }) => ({
        text: `<b>${plain(label)}</b>`,
        xref: "paper",
        yref: "paper",
        x: 0,
        y: domain[1],
        xanchor: "left",
        yanchor: "bottom",
        showarrow: false,
      })),
      ...broken.layout,
    };
    panels.forEach(({ line, domain, label }, i) => {
      const rate = label !== this.#choice.value;
      const more = { domain, anchor: "x", ...(rate && { rangemode: "tozero", nticks: 4 }) };
      layout[`yaxis${i + 2}`] = yAxis([line], rate ? {} : view, more);
    });
    return {
      traces: [
        bars(
          (lane) => lane.started,
          (lane) => lane.joined ?? lane.ended,
          0.18,
        ),
        bars(
          (lane) => lane.joined,
          (lane) => lane.ended,
          0.55,
        ),
        ...marks(rows, start, range, width),
        ...panels.flatMap(({ line }, i) => traces(line, { yaxis: `y${i + 2}`, stops })),
        ...broken.marks,
      ],
      layout,
    };
  }

  #explain(x, height, xPerPixel) {
    const { panels, rows, laneDomain, start } = this.#scene;
    const pointed = rows[Math.floor((1 - height / laneDomain[1]) * rows.length)];
    const near = ({ time }) => Math.abs(time - start - x) < 8 * xPerPixel;
    const events = (pointed?.events ?? rows.flatMap((row) => row.events)).filter(near);
    const values = valuesAt(
      panels.map(({ line }) => line),
      x,
      xPerPixel,
    );
    const told = events
      .slice(0, 5)
      .map(({ time, message }) =>
        h("p", h("span.muted", moment(time)), " ", message.slice(0, 300)),
      );
    return values || told.length ? [values, told] : null;
  }
}

/** Where everything goes. Heights are in pixels, and domains are shares of the whole height. */
function arrange(job, history, panels, zoom) {
  const start = origin(job);
  const seen = [
    start + 1,
    isActive(job) ? now() : job.finished_at ? epoch(job.finished_at) : start,
    ...history.lanes.map((lane) => lane.ended ?? lane.events.at(-1).time),
    ...panels.map(({ line }) => line.all.at(-1)?.time ?? start),
  ];
  const end = Math.max(...seen);
  const range = zoom ?? [-0.005 * (end - start), 1.01 * (end - start)];
  const inRange = history.lanes.filter(
    (lane) => lane.started - start <= range[1] && (lane.ended ?? end) - start >= range[0],
  );
  const rows = inRange.slice(-MOST_LANES);
  const omitted = inRange.length - rows.length;
  if (history.checkpoints.length || !rows.length)
    rows.push({ id: "saved", events: history.checkpoints });

  const [rowHeight, gap] = [rows.length > 12 ? 14 : 24, 24];
  const height = panels.reduce(
    (sum, panel) => sum + panel.height + gap,
    rows.length * rowHeight + 12,
  );
  let top = height;
  for (const panel of panels) {
    panel.domain = [(top - gap - panel.height) / height, (top - gap) / height];
    top -= gap + panel.height;
  }
  const laneDomain = [0, (rows.length * rowHeight) / height];
  return { history, panels, rows, omitted, rowHeight, height, laneDomain, start, end, range };
}

/** A week has thousands of checkpoints, so marks that would cover each other are drawn once. */
function marks(rows, start, [from, to], width) {
  return [...MARKS].map(([kind, { symbol, tone, size }]) => {
    const places = new Map();
    rows.forEach(({ events }, row) => {
      for (const event of events) {
        const x = event.time - start;
        if (event.kind !== kind || x < from || x > to) continue;
        places.set(`${row} ${Math.round((x / (to - from)) * (width / 10))}`, [x, row]);
      }
    });
    return {
      name: kind,
      x: [...places.values()].map(([x]) => x),
      y: [...places.values()].map(([, row]) => row),
      mode: "markers",
      cliponaxis: false,
      marker: { symbol, size, color: colour(tone), line: { color: colour("card"), width: 1 } },
    };
  });
}
