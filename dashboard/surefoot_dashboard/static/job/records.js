// A job's events, files and spec.

import { address, api, request } from "../lib/api.js";
import { $, h, offerFilter, render } from "../lib/dom.js";
import { bytes, count, epoch, moment, param } from "../lib/format.js";
import { flatten } from "../lib/jobs.js";
import { inUrl } from "../lib/url.js";
import { badge, card, empty, facts, minor, table, when } from "../lib/widgets.js";

const TONES = new Map([
  ...["worker_lost", "worker_stuck", "storage_failed", "checkpoint_invalid"].map((kind) => [
    kind,
    "failed",
  ]),
  ["shards_lost", "failed"],
  ["centre_lost", "failed"],
  ["copies_short", "queued"],
  ["copies_restored", "succeeded"],
  ...["drain", "rollback", "warning", "partition", "params_unread", "advice"].map((kind) => [
    kind,
    "queued",
  ]),
  ...["worker_joined", "recovered", "storage_recovered", "partition_healed"].map((kind) => [
    kind,
    "succeeded",
  ]),
]);
const MOST_ARTIFACTS = 1000;

const words = (kind) => kind.replaceAll("_", " ");

export function showEvents(events, most) {
  const choice = $("#event-kind");
  const kinds = [...new Set(events.map(({ kind }) => kind))].sort();
  offerFilter(choice, "All kinds", kinds, inUrl("kind"), words);
  const matching = events.filter(({ kind }) => !choice.value || kind === choice.value);
  const columns = [
    { title: "Time", style: "muted", cell: ({ time }) => moment(epoch(time)) },
    { title: "Step", style: "number", cell: ({ step }) => (step === null ? null : count(step)) },
    {
      title: "Kind",
      style: "wide-only",
      cell: ({ kind }) => badge(words(kind), TONES.get(kind) ?? "none"),
    },
    { title: "What happened", style: "grow text", cell: ({ message }) => message },
  ];
  const rows = matching.slice(-most).reverse();
  const more = h(
    "footer",
    h("button", { type: "button", "data-more": true }, "Show earlier events"),
  );
  render(
    $("#events"),
    h(
      "div.card",
      table(columns, rows, { key: ({ id }) => id, stacks: true }),
      matching.length > most && more,
    ),
  );
}

const download = (job, path, label) =>
  h(
    "a",
    {
      href: address(`/jobs/${job.id}/${path.split("/").map(encodeURIComponent).join("/")}`),
      download: true,
    },
    label,
  );

export async function showFiles(job) {
  const lists = ["artifacts", "checkpoints"].map((kind) => api(`/jobs/${job.id}/${kind}`));
  const [artifacts, checkpoints] = (await Promise.all(lists)).map(({ items }) => items);
  const size = { title: "Size", style: "number", cell: (file) => bytes(file.size) };
  const artifactColumns = [
    {
      title: "File",
      style: "grow text",
      cell: ({ path }) => download(job, `artifacts/${path}`, path),
    },
    {
      title: "SHA-256",
      style: "wide-only",
      cell: ({ sha256 }) => h("code", { title: sha256 }, sha256.slice(0, 16)),
    },
    size,
  ];
  const zip = ({ name, step }) => download(job, `checkpoints/${name}`, `step-${step}.zip`);
  const checkpointColumns = [
    { title: "Step", style: "number", cell: ({ step }) => h("strong", count(step)) },
    {
      title: "Saved",
      cell: ({ created_at, reason, best }) => [
        when(created_at),
        minor(best === null ? reason : `${reason}; the best`),
      ],
    },
    { title: "Holds", style: "wide-only", cell: ({ objects }) => objects.join(", ") },
    { title: "File", style: "grow", cell: zip },
    size,
  ];
  const exported = (name, label) =>
    h(
      "a.button",
      {
        href: address(
          `/jobs/${job.id}/export/${name}`,
          name.startsWith("metrics") ? { system: true } : {},
        ),
        download: true,
      },
      label,
    );
  render(
    $("#panel-files"),
    card(
      "Artifacts",
      artifacts.length
        ? table(artifactColumns, artifacts.slice(0, MOST_ARTIFACTS), { key: ({ path }) => path })
        : empty(
            "None yet",
            h("p", "What the script writes to ", h("code", "run.output_dir"), " shows here."),
          ),
      artifacts.length > MOST_ARTIFACTS &&
        h(
          "span.muted",
          `The first ${count(MOST_ARTIFACTS)}; surefoot download gets all ${count(artifacts.length)}.`,
        ),
    ),
    card(
      "Checkpoints",
      checkpoints.length
        ? table(checkpointColumns, checkpoints, { key: ({ name }) => name })
        : empty(
            "None yet",
            h(
              "p",
              "They are saved as the spec's ",
              h("code", "checkpoint"),
              " says, and when the job stops.",
            ),
          ),
    ),
    card(
      "Export",
      h(
        "div.prose.buttons",
        exported("metrics.csv", "Metrics as CSV"),
        exported("metrics.tfevents", "Metrics for TensorBoard"),
        exported("logs.txt", "The log"),
        exported("spec.yaml", "The spec"),
      ),
      !Object.keys(job.latest).length &&
        h("span.muted", "The job has logged no metrics, so their exports have no points."),
    ),
  );
}

/** As the server writes it: JavaScript would round a large seed, and turn 1.0 into 1. */
export const specText = async (jobId) =>
  (await request(`/jobs/${encodeURIComponent(jobId)}/export/spec.yaml`)).text();

export async function showSpec(job) {
  const text = await specText(job.id);
  const time = (timestamp) => timestamp && moment(epoch(timestamp));
  const params = flatten(job.spec.params).map(([name, value]) => [name, h("code", param(value))]);
  const again =
    document.body.dataset.role !== "viewer" &&
    h("a", { href: `/submit?like=${job.id}` }, "Submit one like it");
  const links = h("span.hint.buttons", download(job, "export/spec.yaml", "Download"), again);
  const details = facts([
    ["Submitted", time(job.created_at)],
    ["Started", time(job.started_at)],
    ["Finished", time(job.finished_at)],
    ["Times started", count(job.attempt)],
    ["Priority", count(job.spec.priority)],
    ["Hash of the weights", job.digest && h("code", job.digest)],
  ]);
  render(
    $("#panel-spec"),
    card("Spec", h("pre", { tabindex: 0 }, text), links),
    h("div.stack", params.length > 0 && card("Params", facts(params)), card("Details", details)),
  );
}
