// Where each worker's time goes, and whether more workers would help.

import { api } from "../lib/api.js";
import { $, h, render } from "../lib/dom.js";
import { bytes, count, counted, duration, NONE, number, percent } from "../lib/format.js";
import { isStraggler } from "../lib/jobs.js";
import { badge, bar, card, empty, minor, swatch, table } from "../lib/widgets.js";

const MOST_GONE = 100;
const ACTIVITIES = [
  ["data", "series-1"],
  ["compute", "series-0"],
  ["waiting", "faint"],
  ["communication", "series-4"],
];

function timeSpent({ seconds = {} }) {
  const total = ACTIVITIES.reduce((sum, [name]) => sum + (seconds[name] ?? 0), 0);
  if (!total) return NONE;
  const parts = ACTIVITIES.map(([name, tone]) => [name, tone, (seconds[name] ?? 0) / total]);
  const piece = ([name, tone, share]) =>
    h("span", {
      style: `flex-grow: ${share.toFixed(4)}; background: var(--${tone})`,
      title: `${name}: ${duration(share * total)}`,
    });
  return [
    h("div.shares", parts.map(piece)),
    minor(parts.map(([name, , share]) => `${name} ${percent(share)}`).join(" · ")),
  ];
}

function speed(worker) {
  const { speed: share, micro_batches: dealt } = worker.usage;
  if (share === undefined) return NONE;
  const load =
    dealt === undefined ? "" : `, ${number(dealt, 3)} micro-batch${dealt === 1 ? "" : "es"}`;
  return [bar(share, isStraggler(worker) ? "queued" : null), minor(percent(share), load)];
}

const use = (share, memory) =>
  share === undefined ? NONE : [`${Math.round(share)}%`, minor(bytes(memory))];

const holds = ({ usage }) =>
  usage.shards === undefined
    ? NONE
    : [counted(usage.shards, "shard"), minor(bytes(usage.shard_bytes))];

function lackOfCopies(job) {
  const short = Math.max(0, ...job.workers.map(({ usage }) => usage.short_shards ?? 0));
  if (!short) return null;
  const copies = job.spec.shard.copies;
  const text = `${counted(short, "shard")} with fewer than ${copies} copies: one more loss could cost steps.`;
  return h("div.prose", h("p", { role: "alert" }, badge("at risk", "failed"), " ", text));
}

export function showWorkers(job, history) {
  const live = new Set(job.workers.map(({ id }) => id));
  const gone = history.lanes
    .filter(({ id }) => !live.has(id))
    .slice(-MOST_GONE)
    .reverse();
  const rows = [
    ...job.workers,
    ...gone.map((lane) => ({
      ...lane,
      state: lane.fate ?? "left",
      seconds: lane.spent,
      usage: {},
    })),
  ];
  if (!rows.length) return render($("#workers"), empty("No workers yet", h("p", job.reason)));
  const any = (key) => rows.some(({ usage }) => key in usage);
  const columns = [
    { title: "Worker", cell: (w) => [h("strong", w.id), w.leader && minor("leader")] },
    {
      title: "State",
      cell: (w) => [
        badge(w.state),
        isStraggler(w) && badge("straggler", "queued"),
        w.cause && minor(w.cause),
      ],
    },
    {
      title: "Node",
      style: "wide-only",
      cell: (w) => [
        h("code", w.node?.slice(0, 12) ?? NONE),
        minor([w.gpu && `GPU ${w.gpu}`, w.pid && `pid ${w.pid}`].filter(Boolean).join(", ")),
      ],
    },
    { title: "Where the time goes", style: "grow", cell: timeSpent },
    any("speed") && { title: "Speed", style: "meter", cell: speed },
    any("shards") && { title: "Holds", style: "number", cell: holds },
    any("gpu_percent") && {
      title: "GPU",
      style: "number",
      cell: ({ usage }) => use(usage.gpu_percent, usage.gpu_memory_bytes),
    },
    any("cpu_percent") && {
      title: "CPU",
      style: "number",
      cell: ({ usage }) => use(usage.cpu_percent, usage.memory_bytes),
    },
  ];
  const key = h(
    "ul.key",
    ACTIVITIES.map(([name, tone]) => h("li", swatch(tone), name)),
  );
  render(
    $("#workers"),
    card(
      "Workers",
      [lackOfCopies(job), table(columns, rows, { key: ({ id }) => id, stacks: true })],
      key,
    ),
  );
}

export async function showSpeedup(job) {
  const { advice, noise_scale, batch_size, items } = await api(`/jobs/${job.id}/speedup`);
  const best = Math.max(...items.map(({ speedup }) => speedup));
  const columns = [
    {
      title: "Workers",
      cell: ({ workers }) => [
        h("strong", count(workers)),
        workers === job.workers.length && [" ", badge("now", "running")],
      ],
    },
    { title: "Speed-up", style: "number", cell: ({ speedup }) => `${speedup.toFixed(2)}×` },
    {
      title: "",
      style: "grow wide-only",
      cell: ({ speedup, measured }) => bar(speedup / best, measured ? null : "predicted"),
    },
    { title: "A step takes", style: "number", cell: ({ step_seconds }) => duration(step_seconds) },
    { title: "Cost", style: "number", cell: ({ cost }) => `${cost.toFixed(2)}×` },
    {
      title: "Source",
      style: "muted",
      cell: ({ measured }) => (measured ? "measured" : "predicted"),
    },
  ];
  const notes = [
    items.length > 0 && "Speed-up and cost are against one worker.",
    batch_size && `The batch is ${count(batch_size)} samples.`,
    noise_scale && `The gradient noise scale is ${number(noise_scale, 3)}.`,
  ];
  const body = [
    h("div.prose", h("p", advice), minor(notes.filter(Boolean).join(" "))),
    items.length > 0 && table(columns, items),
  ];
  render($("#speedup"), card("Would more workers help?", body));
}
