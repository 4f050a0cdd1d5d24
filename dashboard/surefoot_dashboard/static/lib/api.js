// Calls to the REST API, and what the page says when they fail.

import { $, say } from "./dom.js";
import { parse } from "./json.js";

const PATIENCE = 20_000;

export class Unreachable extends Error {
  message = "The server cannot be reached, so this may not have been done. Try again.";
}

/** A problem document. */
export class Refused extends Error {
  constructor({ status, detail, errors = [] }) {
    super(detail);
    Object.assign(this, { status, errors });
  }
}

export function address(path, query = {}) {
  const pairs = Object.entries(query)
    .flatMap(([key, values]) => [values].flat().map((value) => [key, value]))
    .filter(([, value]) => value !== null && value !== undefined);
  return `/api/v1${path}${pairs.length ? `?${new URLSearchParams(pairs)}` : ""}`;
}

let skew = 0;

/** Seconds since the epoch by the server's clock, which is the one that dates the records. */
export const now = () => Date.now() / 1000 + skew;

export async function request(path, { query, json, headers = {}, ...options } = {}) {
  const response = await fetch(address(path, query), {
    headers: {
      "Surefoot-Dashboard": "1",
      ...(json && { "Content-Type": "application/json" }),
      ...headers,
    },
    body: json && JSON.stringify(json),
    signal: options.body ? null : AbortSignal.timeout(PATIENCE), // an upload may take long
    ...options,
  }).catch((error) => {
    throw error.name === "AbortError" ? error : new Unreachable();
  });
  const isProblem = response.headers.get("content-type")?.includes("problem+json");
  if (response.status >= 500 && !isProblem) throw new Unreachable(); // a proxy's answer
  $("#offline").hidden = true;
  const ahead = (Date.parse(response.headers.get("date")) - Date.now()) / 1000;
  skew = Math.abs(ahead) > 5 ? ahead : 0; // the header is only good to a second or two
  if (response.ok) return response;
  if (response.status === 401 && !headers.Authorization) location.reload(); // leads to signing in
  const { status, statusText } = response;
  throw new Refused(isProblem ? await response.json() : { status, detail: statusText });
}

export async function api(path, options) {
  const response = await request(path, options);
  if (response.status === 204) return null;
  return response
    .text()
    .then(parse)
    .catch(() => {
      throw new Unreachable();
    });
}

let reporter = null;

/**
 * Shows an error at the top of the page, until `resolved` is called with the same source. A source
 * is something that tries again by itself, which is what the banner promises.
 */
export function report(error, source = null) {
  if (error instanceof Unreachable && source) {
    $("#offline").hidden = false;
    return;
  }
  reporter = source;
  say($("#problem"), error.message);
  if (!(error instanceof Refused || error instanceof Unreachable)) console.error(error);
}

export function resolved(source = null) {
  if (reporter === source) say($("#problem"), null);
}

/** Whether asking again could go better. */
export const passing = (error) => error instanceof Unreachable || error.status >= 500;
