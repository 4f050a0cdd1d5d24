// Numbers and times, for people.

import { now } from "./api.js";
import { stringify } from "./json.js";

export const NONE = "–";

export const count = (value) => Math.round(value).toLocaleString("en-US");

export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** A metric's value, which the API sends as a string when it is not finite. */
export function number(value, digits = 5) {
  if (value === null || value === undefined) return NONE;
  const size = Math.abs(Number(value));
  if (!Number.isFinite(size)) return String(value).replace("Infinity", "∞");
  const rounded = Number(Number(value).toPrecision(digits));
  if (size >= 1e9 || (size > 0 && size < 1e-3)) return rounded.toExponential();
  if (size >= 10 ** digits) return count(Number(value));
  return rounded.toLocaleString("en-US", { maximumSignificantDigits: digits });
}

/** `number`, with as many digits as it takes to tell these values apart. */
export function numberAmong(values) {
  const distinct = [...new Set(values.filter(Number.isFinite))];
  let digits = 5;
  while (digits < 17 && new Set(distinct.map((it) => number(it, digits))).size < distinct.length)
    digits++;
  return (value) => number(value, digits);
}

export const percent = (share) => `${Math.round(100 * share)}%`;

export function bytes(size) {
  if (size === null || size === undefined) return NONE;
  const power = Math.min(4, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  return `${number(size / 1024 ** power, 3)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** In its two largest units. */
export function duration(seconds) {
  if (seconds > 0 && seconds < 0.9995) return `${number(seconds * 1000, 3)} ms`;
  if (seconds < 10) return `${number(Math.max(0, seconds), 2)} s`;
  return units(Math.round(seconds), 2);
}

export function units(seconds, most = 4) {
  const parts = [
    [Math.floor(seconds / 86400), "d"],
    [Math.floor(seconds / 3600) % 24, "h"],
    [Math.floor(seconds / 60) % 60, "min"],
    [Number((seconds % 60).toFixed(3)), "s"],
  ];
  const first = parts.findIndex(([size]) => size);
  const shown = parts.slice(first, first + most).filter(([size]) => size);
  return shown.map((part) => part.join(" ")).join(" ") || "0";
}

export const epoch = (timestamp) => Date.parse(timestamp) / 1000;

const dates = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  hourCycle: "h23",
});

/** In the browser's time zone. */
export const moment = (seconds) => dates.format(seconds * 1000);

export function ago(seconds) {
  const age = now() - seconds;
  return age < 60 ? "just now" : `${units(Math.round(age), 1)} ago`;
}

/** Any JSON value, such as a param's. Text has quotes where it could pass for something else. */
export function param(value) {
  if (value === undefined) return NONE;
  const bare = typeof value === "string" && !/^([-\d\s"[{]|(true|false|null)?$)|\s$/.test(value);
  return bare ? value : stringify(value);
}

const COLOUR_CODES = new RegExp(`${String.fromCharCode(27)}\\[[0-9;?]*[A-Za-z]`, "g");

export const withoutColour = (text) => text.replace(COLOUR_CODES, "");
