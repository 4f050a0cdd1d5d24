// The curves that charts have asked for.
//
// A curve is fetched whole, thinned by the server, whenever its job or the zoom has changed. That
// costs more than appending points, but no lost connection or redone step can leave it wrong.

import { api } from "../lib/api.js";
import { origin } from "../lib/jobs.js";

const NAMES_PER_REQUEST = 12; // they must fit in an address

const edition = (job) =>
  JSON.stringify([
    job.step,
    job.steps_redone,
    job.state,
    job.latest,
    Math.floor(job.seconds_run / 10),
  ]);

// Until it is zoomed, one curve serves both axes.
const key = (job, name, axis, zoom) => `${job.id} ${zoom ? axis : "whole"} ${name}`;

/** A job that was just deleted has none, and must not hold up the others' charts. */
async function itemsOf(job, route, query) {
  try {
    return (await api(`/jobs/${job.id}/metrics/${route}`, { query })).items;
  } catch (error) {
    if (error.status === 404) return [];
    throw error;
  }
}

export class Curves {
  #names = new Map();
  #curves = new Map();

  async names(job) {
    const stamp = edition(job);
    if (this.#names.get(job.id)?.stamp !== stamp) {
      const items = await itemsOf(job, "names");
      this.#names.set(job.id, { stamp, items });
    }
    return this.#names.get(job.id).items;
  }

  get(job, name, axis, zoom) {
    const held = (range) => this.#curves.get(key(job, name, axis, range))?.curve;
    return held(zoom) ?? held(null);
  }

  async load(job, names, axis, zoom, smoothing) {
    const stamp = `${edition(job)} ${zoom} ${smoothing}`;
    const entries = names.map((name) => {
      const at = key(job, name, axis, zoom);
      if (!this.#curves.has(at)) this.#curves.set(at, { name });
      return this.#curves.get(at);
    });
    const stale = entries.filter((entry) => entry.stamp !== stamp);
    const [start, end] = zoom?.map((x) => x + (axis === "time" ? origin(job) : 0)) ?? [];
    while (stale.length) {
      const some = stale.splice(0, NAMES_PER_REQUEST);
      const fetched = fill(job, some, { smoothing, ...(zoom && { axis, start, end }) });
      for (const entry of some) Object.assign(entry, { stamp, fetched });
    }
    await Promise.all(entries.map(({ fetched }) => fetched));
  }
}

async function fill(job, entries, settings) {
  const query = { name: entries.map(({ name }) => name), ...settings };
  try {
    const items = await itemsOf(job, "curves", query);
    for (const entry of entries) entry.curve = items.find(({ name }) => name === entry.name);
  } catch (error) {
    for (const entry of entries) entry.stamp = null;
    throw error;
  }
}
