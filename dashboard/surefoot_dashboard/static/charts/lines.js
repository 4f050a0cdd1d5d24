// From the curves that the server sends to what a chart draws.

import { h } from "../lib/dom.js";
import { count, moment, number, units } from "../lib/format.js";
import { origin } from "../lib/jobs.js";
import { swatch } from "../lib/widgets.js";
import { axis, colour } from "./plot.js";

const FEW = 30; // points, as from an evaluation each epoch: they get dots
const TICKS = [0.001, 0.01, 0.1, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800]
  .concat([1, 2, 3, 6, 12].map((hours) => hours * 3600))
  .concat([1, 2, 7, 14, 28, 364].map((days) => days * 86400));

/** plotly's own arithmetic overflows near the ends of a double's range. */
export const drawable = (y) => Math.abs(y) < 1e200;
const flushed = (y) => (Math.abs(y) < 1e-200 ? 0 : y);

/** One job's curve on one axis. `source` is {job, label, colour, dash}. */
export function toLine(source, curve, axisName, smooth = false) {
  const shift = axisName === "time" ? origin(source.job) : 0;
  const pointsOf = (columns) =>
    columns.value
      .map((value, i) => ({
        x: columns[axisName][i] - shift,
        y: flushed(Number(value)),
        smoothed: columns.smoothed?.[i],
        step: columns.step[i],
        time: columns.time?.[i],
      }))
      .sort((a, b) => a.x - b.x);
  const finite = ({ y }) => drawable(y);
  const all = pointsOf(curve);
  const points = all.filter(finite);
  const faint = { ...source, label: `${source.label} (undone)`, dash: "dot", opacity: 0.35 };
  const undone = (curve.undone ?? []).map((part) => toLine(faint, part, axisName));
  return {
    source,
    all,
    points,
    undone,
    typical: curve.means ? pointsOf(curve.means).filter(finite) : points,
    trend:
      smooth && curve.smoothed && points.map(({ x, smoothed }) => ({ x, y: flushed(smoothed) })),
    broken: all.filter((point) => !finite(point)),
    cuts: axisName === "time" ? undone.map((part) => part.all[0].x) : [],
  };
}

const withUndone = (lines) => lines.flatMap((line) => [line, ...(line.undone ?? [])]);

const heights = (lines) => lines.flatMap(({ points }) => points.map(({ y }) => y));

/** What a reader could not tell from the lines alone. */
export function caveats(lines, log) {
  const values = heights(withUndone(lines));
  const notes = [];
  if (lines.some(({ undone }) => undone.length))
    notes.push("Faint dots are steps that a return to a checkpoint undid.");
  if (log && values.some((y) => y <= 0)) {
    const logarithmic = values.some((y) => y > 0);
    notes.push(
      logarithmic
        ? "The log scale hides values of 0 and below."
        : "No value is above 0, so the scale is linear.",
    );
  }
  return notes.join(" ");
}

/** How many digits tell these values apart, to a hundredth of their range. */
function digitsFor(values) {
  const [low, high] = [Math.min, Math.max].map((pick) =>
    values.reduce((a, b) => pick(a, b), values[0]),
  );
  const needed = Math.ceil(Math.log10(Math.max(-low, high) / (high - low || 1))) + 2;
  return Math.min(15, Math.max(5, needed || 0));
}

/** The line is cut at each of `breaks`, so that a pause does not look like training. */
function columns(points, breaks) {
  const [x, y] = [[], []];
  let next = 0;
  for (const point of points) {
    for (; breaks[next] < point.x; next++) {
      x.push(null);
      y.push(null);
    }
    x.push(point.x);
    y.push(point.y);
  }
  return { x, y };
}

export function traces({ source, points, trend, undone, cuts }, { yaxis = "y", stops = [] } = {}) {
  const breaks = [...stops, ...cuts].sort((a, b) => a - b);
  const faint = undone.flatMap((line) => traces(line, { yaxis }));
  const color = colour(source.colour);
  const trace = (shown, width, more) => ({
    ...columns(shown, breaks),
    yaxis,
    mode: "lines",
    line: { color, width, dash: source.dash },
    ...more,
  });
  if (trend) return [trace(points, 1, { opacity: 0.28 }), trace(trend, 2), ...faint];
  const dots = points.length <= FEW && { mode: "lines+markers", marker: { color, size: 5 } };
  return [trace(points, source.width ?? 1.5, { opacity: source.opacity ?? 1, ...dots }), ...faint];
}

/** NaN and infinity have no height, so they are triangles on a hidden axis, along the top. */
export function brokenMarks(lines, yaxis, over = "y") {
  const marked = withUndone(lines).filter(({ broken }) => broken.length);
  const marks = marked.map(({ source, broken }) => ({
    x: broken.map(({ x }) => x),
    y: broken.map(() => 0.96),
    yaxis: `y${yaxis}`,
    mode: "markers",
    marker: { symbol: "triangle-up", size: 9, color: colour(lines[1] ? source.colour : "bad") },
  }));
  const hidden = axis({ overlaying: over, range: [0, 1], visible: false });
  return { marks, layout: marks.length ? { [`yaxis${yaxis}`]: hidden } : {} };
}

export function extent(lines) {
  const ends = withUndone(lines).flatMap(({ all }) => (all.length ? [all[0].x, all.at(-1).x] : []));
  if (!ends.length) return [0, 1];
  const [from, to] = [Math.min(...ends), Math.max(...ends)];
  const room = (to - from) * 0.01 || 1;
  return [from - room, to + room];
}

export function xAxis(axisName, [from, to], width) {
  const common = { range: [from, to], fixedrange: false, type: "linear", tickangle: 0 };
  const room = Math.max(2, Math.floor(width / 110));
  if (axisName === "step") {
    const whole = to - from < room ? { dtick: 1 } : { nticks: room + 2 };
    return axis({ ...common, ...whole, tickformat: ",d" });
  }
  const gap = TICKS.find((size) => (to - from) / size <= room) ?? (to - from) / room;
  const first = Math.max(0, Math.ceil(from / gap));
  const tickvals = Array.from({ length: room + 1 }, (_, i) => (first + i) * gap);
  return axis({ ...common, tickvals, ticktext: tickvals.map((seconds) => units(seconds)) });
}

export function yAxis(lines, { log, trim }, more = {}) {
  const all = lines.flatMap(({ typical }) => typical.map(({ y }) => y));
  const drawn = heights(withUndone(lines));
  const logarithmic = log && drawn.some((y) => y > 0);
  const ticks = { tickformat: `.${digitsFor(drawn)}~g`, ticksuffix: " ", nticks: 6 };
  const options = { type: logarithmic ? "log" : "linear", ...ticks, ...more };
  if (trim && all.length > FEW) {
    const sorted = (logarithmic ? all.filter((y) => y > 0).map(Math.log10) : all).sort(
      (a, b) => a - b,
    );
    const [low, high] = [0.05, 0.95].map((share) => sorted[Math.floor(share * sorted.length)]);
    const room = 0.2 * (high - low);
    if (room > 0) {
      options.range = [low - room, high + room];
      options.tickformat = `.${digitsFor(options.range.map((y) => (logarithmic ? 10 ** y : y)))}~g`;
    }
  }
  return axis(options);
}

const nearest = (points, x) =>
  points.reduce((best, point) => (Math.abs(point.x - x) < Math.abs(best.x - x) ? point : best));

/** Within a few pixels the pointer goes to the point that stands out, since that is its aim. */
function aimedAt({ all }, x, xPerPixel) {
  const near = all.filter((point) => Math.abs(point.x - x) <= 3 * xPerPixel);
  if (near.length < 3) return nearest(all, x);
  const middle = near.map(({ y }) => y).sort((a, b) => a - b)[near.length >> 1];
  const distance = ({ y }) => (Number.isFinite(y) ? Math.abs(y - middle) : Infinity);
  return near.reduce((best, point) => (distance(point) > distance(best) ? point : best));
}

/** A table of the point at `x`, of each line that reaches there. */
export function valuesAt(lines, x, xPerPixel) {
  const reach = 8 * xPerPixel;
  const shown = withUndone(lines).filter(
    ({ all }) => all[0]?.x - reach <= x && x <= all.at(-1).x + reach,
  );
  if (!shown.length) return null;
  const smoothed = shown.some(({ trend }) => trend?.length);
  const timed = shown[0].all[0].time !== undefined;
  const digits = digitsFor(heights(shown)) + 1;
  const row = (line) => {
    const point = aimedAt(line, x, xPerPixel);
    return h(
      "tr",
      h("th", swatch(line.source.colour), line.source.label),
      h("td", h("strong", number(point.y, digits))),
      smoothed && h("td", number(line.trend ? point.smoothed : null, digits)),
      h("td", count(point.step)),
      timed && h("td", moment(point.time)),
    );
  };
  const titles = ["", "Value", smoothed && "Smoothed", "Step", timed && "Time"];
  const head = titles.filter((title) => title !== false).map((title) => h("td.muted", title));
  return h("table", h("tr", head), shown.map(row));
}
