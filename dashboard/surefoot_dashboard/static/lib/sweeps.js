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

/** Whether its value counts: one that crashed or was cancelled may only look good. */
export const inTheRunning = ({ state, value }) =>
  typeof value === "number" && !["failed", "cancelled"].includes(state);

export const aim = ({ spec }) =>
  `${spec.search.goal === "maximize" ? "highest" : "lowest"} ${spec.search.metric}`;

/** Says so if the best trial is not one that has succeeded. */
export const bestSoFar = ({ best }) =>
  best && best.state !== "succeeded" && `, of a trial that is ${best.state}`;

/** A drawn value has seventeen digits, of which a few matter. */
export const drawn = (value) =>
  typeof value === "number" && !Number.isInteger(value) ? number(value) : param(value);
