// The curves that charts have asked for.
//
// A curve is fetched whole, thinned by the server, whenever its job or the zoom has changed. That
// costs more than appending points, but no lost connection or redone step can leave it wrong.

import { api } from "../lib/api.js";
import { origin } from "../lib/jobs.js";

const NAMES_PER_REQUEST = 12; // they must fit in an address

const edition = (job) =>
  JSON.stringify([job.step, job.state, job.latest, Math.floor(job.seconds_run / 10)]);

export class Curves {
  #names = new Map();
  #curves = new Map();

  async names(job) {
    const stamp = edition(job);
    if (this.#names.get(job.id)?.stamp !== stamp) {
      const { items } = await api(`/jobs/${job.id}/metrics/names`);
      this.#names.set(job.id, { stamp, items });
    }
    return this.#names.get(job.id).items;
  }

  get(job, name, axis) {
    return this.#curves.get(`${job.id} ${axis} ${name}`)?.curve;
  }

  async load(job, names, axis, zoom) {
    const stamp = `${edition(job)} ${zoom}`;
    const key = (name) => `${job.id} ${axis} ${name}`;
    const stale = names.filter((name) => this.#curves.get(key(name))?.stamp !== stamp);
    const [start, end] = zoom?.map((x) => x + (axis === "time" ? origin(job) : 0)) ?? [];
    while (stale.length) {
      const name = stale.splice(0, NAMES_PER_REQUEST);
      const query = { name, axis, start, end };
      const { items } = await api(`/jobs/${job.id}/metrics/curves`, { query });
      for (const each of name) {
        this.#curves.set(key(each), { stamp, curve: items.find((item) => item.name === each) });
      }
    }
  }
}
