// What the pages work out from a job.

import { count, duration, epoch } from "./format.js";
import { badge, bar, minor } from "./widgets.js";

export const MOST_COMPARED = 20;
const STRAGGLING = 0.75; // of the fastest worker's speed

export const isActive = ({ state }) => ["starting", "running"].includes(state);

export const isFinished = ({ state }) => ["succeeded", "failed", "cancelled"].includes(state);

export const isStraggler = (worker) => worker.usage?.speed < STRAGGLING;

/** Where a job's time axis starts. */
export const origin = (job) => epoch(job.started_at ?? job.created_at);

export const latest = (job, name) => (Object.hasOwn(job.latest, name) ? job.latest[name] : null);

export const compareLink = (ids) => `/compare?${new URLSearchParams(ids.map((id) => ["job", id]))}`;

export function mayChange({ owner }) {
  const { caller, role } = document.body.dataset;
  return role === "admin" || (role === "user" && caller === owner);
}

export function stateBadge(job) {
  const pending = isActive(job) && { paused: "pausing", cancelled: "cancelling" }[job.wanted];
  return pending ? badge(pending, "paused") : badge(job.state);
}

export function wantedWorkers({ spec }) {
  const { min, max } = spec.workers;
  return min === max ? count(min) : `${count(min)}–${count(max)}`;
}

export const steps = (job) =>
  count(job.step) + (job.total_steps ? ` / ${count(job.total_steps)}` : "");

export function progress(job) {
  const left = job.seconds_left;
  return [
    job.total_steps ? bar(job.step / job.total_steps, job.state) : null,
    left === null ? null : minor(`${duration(Math.ceil(left))} left`),
  ];
}

/** Nested values under dotted names. */
export function flatten(value, prefix = "") {
  return Object.entries(value).flatMap(([key, inner]) => {
    const nested = inner !== null && typeof inner === "object" && !Array.isArray(inner);
    return nested ? flatten(inner, `${prefix}${key}.`) : [[prefix + key, inner]];
  });
}
