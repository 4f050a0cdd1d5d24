// What a job's events add up to: each worker's life.

import { epoch } from "../lib/format.js";
import { isActive } from "../lib/jobs.js";

const attemptOf = (worker) => Number(worker.split(".")[1] ?? 1);

/**
 * `lanes` are {id, node, started, joined, ended, fate, spent, events}, with times in seconds since
 * the epoch. `stops` are the times at which the job ceased to run.
 */
export function retell(events) {
  const lanes = new Map();
  const history = { checkpoints: [], failures: [], stops: [] };
  const close = (time, which = () => true) => {
    for (const lane of lanes.values()) if (which(lane)) lane.ended ??= Math.max(time, lane.started);
  };
  // The controller's events and the supervisor's are stored in batches, not in order of time.
  const dated = events.map((event) => ({ ...event, time: epoch(event.time) }));
  for (const event of dated.sort((a, b) => a.time - b.time)) {
    const { kind, time, worker, data } = event;
    if (kind === "checkpoint") history.checkpoints.push(event);
    if (kind === "worker_lost") history.failures.push(event);
    if (kind === "state" && data.previous === "running") history.stops.push(time);
    if (kind === "state" && !isActive(data)) close(time);
    if (!worker) continue;
    if (!lanes.has(worker)) {
      // Workers that vanished with their supervisor have no event of their own.
      close(history.stops.at(-1) ?? time, ({ id }) => attemptOf(id) < attemptOf(worker));
      lanes.set(worker, { id: worker, node: data.node, started: time, events: [] });
    }
    const lane = lanes.get(worker);
    lane.events.push(event);
    if (kind === "worker_joined") lane.joined ??= time;
    if (kind === "worker_left" || kind === "worker_lost") {
      const fate = kind === "worker_lost" ? "lost" : "left";
      Object.assign(lane, { ended: time, fate, cause: data.cause, spent: data.spent });
    }
  }
  const order = (a, b) =>
    attemptOf(a.id) - attemptOf(b.id) || a.id.localeCompare(b.id, "en", { numeric: true });
  return { ...history, lanes: [...lanes.values()].sort(order) };
}
