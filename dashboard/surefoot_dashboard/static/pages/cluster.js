// Nodes, who holds them, and what is waiting.

import { api, now } from "../lib/api.js";
import { $, h, render } from "../lib/dom.js";
import { bytes, count, counted, duration, epoch, number } from "../lib/format.js";
import { Refresher } from "../lib/live.js";
import { badge, bar, card, empty, figure, jobLink, minor, table } from "../lib/widgets.js";

const STALE_SECONDS = 15;
const MOST_WAITING = 200;

const sum = (items, key) => items.reduce((total, item) => total + (item[key] ?? 0), 0);

function figures({ nodes, waiting, demand, autoscaling }) {
  const held = (label, key) => {
    const [used, all] = [sum(nodes, `${key}_used`), sum(nodes, key)];
    return figure(label, [number(used), h("small", ` / ${number(all)}`)], bar(used / all));
  };
  const draining = sum(nodes, "draining");
  return h(
    "dl.figures",
    figure(
      "Nodes",
      count(nodes.length),
      draining > 0 && minor(h("span.warn", `${count(draining)} draining`)),
    ),
    held("GPUs held", "gpus"),
    held("CPUs held", "cpus"),
    figure("Workers", count(nodes.flatMap(({ workers }) => workers).length)),
    figure("Jobs queued", count(waiting.length)),
    figure(
      "Workers pending",
      count(sum(demand, "workers")),
      minor(autoscaling ? "asked of the autoscaler" : "no autoscaler"),
    ),
  );
}

function device({ index, job_id, job_name, worker, gpu_percent, gpu_memory_bytes }) {
  const measured = gpu_percent !== null;
  return h(
    "li",
    { class: job_id ? "held" : null },
    minor(`GPU ${index}`, worker && ` · ${worker}`),
    job_id ? jobLink(job_id, job_name) : h("span.muted", "free"),
    measured && [
      bar(gpu_percent / 100),
      minor(`${Math.round(gpu_percent)}% · ${bytes(gpu_memory_bytes)}`),
    ],
  );
}

const workerColumns = [
  {
    title: "Job",
    style: "grow",
    cell: (w) => [jobLink(w.job_id, w.job_name), minor(`${w.id} · ${w.owner}`)],
  },
  { title: "State", cell: (w) => badge(w.state) },
  { title: "CPUs held", style: "number", cell: (w) => number(w.cpus) },
  {
    title: "CPU use",
    style: "number",
    cell: (w) => (w.cpu_percent === null ? null : `${Math.round(w.cpu_percent)}%`),
  },
  { title: "Memory", style: "number", cell: (w) => bytes(w.memory_bytes) },
];

function nodeCard(node) {
  const gauge = (label, used, all, show) =>
    h("div", minor(`${label}: ${show(used)} of ${show(all)}`), bar(used / all));
  const labels = Object.entries(node.labels).filter(([key]) => !key.startsWith("ray.io/"));
  const about = [node.address, node.id.slice(0, 12), ...labels.map((pair) => pair.join("="))];
  const body = [
    h(
      "div.prose.stack.tight",
      minor(about.join(" · ")),
      h(
        "div.pair",
        gauge("CPUs held", node.cpus_used, node.cpus, number),
        gauge("Workers' memory", sum(node.workers, "memory_bytes"), node.memory_bytes, bytes),
      ),
      node.devices.length > 0 && h("ul.devices", node.devices.map(device)),
    ),
    node.workers.length > 0 &&
      table(workerColumns, node.workers, { key: (w) => `${w.job_id} ${w.id}` }),
  ];
  const marks = [
    node.head && badge("head", "none"),
    node.accelerator && badge(node.accelerator, "none"),
    node.draining && badge("draining", "queued"),
    node.unreachable && badge("unreachable", "failed"),
  ];
  const element = card(node.hostname, body, marks);
  element.dataset.key = node.id;
  return element;
}

function queue(title, waiting, aside) {
  const columns = [
    { title: "Job", cell: (job) => [jobLink(job.job_id, job.name), minor(job.owner)] },
    { title: "Priority", style: "number", cell: (job) => count(job.priority) },
    { title: "Needs", style: "number", cell: (job) => counted(job.workers, "worker") },
    { title: "Why it waits", style: "grow text", cell: (job) => job.reason },
  ];
  const rows = table(columns, waiting.slice(0, MOST_WAITING), {
    key: (job) => job.job_id,
    stacks: true,
  });
  const shown = waiting.length > MOST_WAITING ? `The first ${MOST_WAITING}` : aside;
  return card(
    title,
    waiting.length ? rows : h("p.prose.muted", "No job is waiting."),
    shown && h("span.muted", shown),
  );
}

function pending(demand) {
  const columns = [
    { title: "Job", style: "grow", cell: (job) => jobLink(job.job_id, job.job_name) },
    { title: "Workers", style: "number", cell: (job) => count(job.workers) },
    {
      title: "Each with",
      style: "number",
      cell: (job) => `${counted(job.gpus, "GPU")}, ${number(job.cpus)} CPU`,
    },
  ];
  return card("Waiting for new nodes", table(columns, demand));
}

function show(view) {
  const age = now() - epoch(view.time);
  const stale = `The controller last saw the cluster ${duration(age)} ago, so this may be out of date. The server's log says why.`;
  const next = view.waiting.filter(({ can_start }) => can_start);
  const never = view.waiting.filter(({ can_start }) => !can_start);
  render(
    $("#cluster"),
    age > STALE_SECONDS && h("p.notice.bad", { "data-key": "stale" }, stale),
    figures(view),
    view.nodes.length
      ? h("div.columns", view.nodes.map(nodeCard))
      : empty("No nodes", h("p", "Ray reports no live node.")),
    (next.length > 0 || !never.length) &&
      queue("Queue", next, next.length > 1 && "The next to start comes first"),
    never.length > 0 && queue("Can never start", never),
    view.demand.length > 0 && pending(view.demand),
  );
}

new Refresher(async () => show(await api("/cluster")), 2).now();
