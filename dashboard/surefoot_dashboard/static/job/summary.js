// The top of a job's page: what it is, how it stands, and what can be done to it.

import { api, report, resolved } from "../lib/api.js";
import { $, h, on, render } from "../lib/dom.js";
import { count, counted, duration, number, withoutColour } from "../lib/format.js";
import {
  compareLink,
  isActive,
  isFinished,
  isStraggler,
  latest,
  mayChange,
  progress,
  stateBadge,
  wantedWorkers,
} from "../lib/jobs.js";
import { action, ask, card, figure, minor, when } from "../lib/widgets.js";

export function showSummary(job) {
  document.title = `${job.name} (${job.state}) · Surefoot`;
  const sweep = job.sweep_id && [" · ", h("a", { href: `/sweeps/${job.sweep_id}` }, "in a sweep")];
  render(
    $("#title"),
    h("h1", h("span.name", job.name), stateBadge(job)),
    h("p", { id: "reason" }, job.reason),
    minor(h("code", job.id), ` · submitted by ${job.owner}, `, when(job.created_at), sweep),
  );
  const error = job.state === "failed" && job.error;
  const traceback = error && h("pre", { tabindex: 0 }, withoutColour(error));
  render($("#failure"), error ? card("Why it failed", traceback) : null);
  render($("#actions"), actions(job));
  render($("#figures"), figures(job));
}

function figures(job) {
  const { recoveries, steps_redone: redone, seconds_lost: lost, loss_name: loss } = job;
  const unsure = recoveries > 0 && job.spec.kind === "torchrun";
  const rate = latest(job, "sys/samples_per_second");
  const slow = job.workers.filter(isStraggler).map(({ id }) => id);
  const total = job.total_steps ? h("small", ` / ${count(job.total_steps)}`) : null;
  return [
    figure("Steps", [count(job.step), total], progress(job)),
    figure(
      "Workers",
      [count(job.workers.length), h("small", ` of ${wantedWorkers(job)} wanted`)],
      slow.length > 0 && minor(h("a.warn", { href: "#workers" }, `Straggling: ${slow.join(", ")}`)),
    ),
    figure(
      "Loss",
      number(latest(job, loss)),
      minor("latest", loss && loss !== "loss" && ` ${loss}`),
    ),
    figure(
      "Throughput",
      number(rate, 3),
      minor(job.state === "running" || !rate ? "samples per second" : "samples per second, last"),
    ),
    figure(
      "Recoveries",
      count(recoveries),
      minor(
        unsure
          ? `at least ${duration(lost)} lost, and ${redone ? `${counted(redone, "step")} or more` : "all unsaved steps"} redone`
          : `${counted(redone, "step")} redone, ${duration(lost)} lost`,
      ),
    ),
    figure(
      "Run time",
      duration(Math.round(job.seconds_run)),
      minor(`${number(job.gpu_seconds / 3600, 3)} GPU-hours`),
    ),
  ];
}

function actions(job) {
  const compare = h("a.button", { href: compareLink([job.id]), "data-key": "compare" }, "Compare");
  if (!mayChange(job)) return compare;
  const ending = job.state === "succeeded" || (isActive(job) && job.wanted === "cancelled");
  const halted = job.wanted === "paused" || isFinished(job);
  return [
    compare,
    !ending && [
      isActive(job) && action("stack", "Stacks"),
      action("resize", "Resize"),
      action("priority", "Priority"),
      // One key for both, so that the keyboard's focus stays on the button as it changes.
      h(
        "button",
        { type: "button", "data-action": halted ? "resume" : "pause", "data-key": "halt" },
        halted ? "Resume" : "Pause",
      ),
    ],
    isFinished(job)
      ? action("delete", "Delete", "risky")
      : !ending && action("cancel", "Cancel", "risky"),
  ];
}

/** `current()` gives the job, and `changed()` is called once the server has taken a change. */
export function handleActions(current, changed) {
  on(document, "click", "[data-action]", ({ dataset }) => {
    const job = current();
    const send = (path, options) => api(`/jobs/${job.id}${path}`, options).then(changed);
    const patch = (json) => send("", { method: "PATCH", json });
    const post = () => send(`/${dataset.action}`, { method: "POST" });
    const dialog = $(`dialog#${dataset.action}`);
    resolved();
    switch (dataset.action) {
      case "resize":
        render(
          $("[data-limit]", dialog),
          job.useful_workers &&
            `A step has work for at most ${counted(job.useful_workers, "worker")}.`,
        );
        return ask(
          dialog,
          ({ min, max }) => patch({ workers: { min: Number(min), max: Number(max) } }),
          job.spec.workers,
        );
      case "priority":
        return ask(dialog, ({ priority }) => patch({ priority: Number(priority) }), {
          priority: job.spec.priority,
        });
      case "stack":
        location.hash = "#workers";
        return post().catch(report);
      case "cancel":
        return ask(dialog, post);
      case "delete":
        return ask(dialog, () =>
          api(`/jobs/${job.id}`, { method: "DELETE" }).then(() => location.assign("/")),
        );
      default:
        return post().catch(report);
    }
  });
}
