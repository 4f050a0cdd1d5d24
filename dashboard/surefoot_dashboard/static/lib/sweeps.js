// What the list of sweeps and a sweep's page both show.

import { count, number, param } from "./format.js";
import { bar, minor } from "./widgets.js";

const OVER = ["succeeded", "failed", "cancelled", "stopped"];

export const trialsOver = ({ counts }) =>
  OVER.reduce((sum, state) => sum + (counts[state] ?? 0), 0);

export function trialProgress(sweep) {
  const states = Object.entries(sweep.counts).filter(([, trials]) => trials);
  return [
    bar(trialsOver(sweep) / sweep.total_trials, sweep.state),
    minor(states.map(([state, trials]) => `${count(trials)} ${state}`).join(", ")),
  ];
}

export const aim = ({ spec }) =>
  `${spec.search.goal === "maximize" ? "highest" : "lowest"} ${spec.search.metric}`;

/** A drawn value has seventeen digits, of which a few matter. */
export const drawn = (value) =>
  typeof value === "number" && !Number.isInteger(value) ? number(value) : param(value);
