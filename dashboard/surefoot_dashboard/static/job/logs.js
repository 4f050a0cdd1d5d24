// The log: its last lines, then new ones as they come. The server does the searching.

import { address, api, report } from "../lib/api.js";
import { $, debounced, h, offerFilter, say } from "../lib/dom.js";
import { epoch, moment, withoutColour } from "../lib/format.js";
import { follow, Refresher } from "../lib/live.js";
import { inUrl, keepInUrl } from "../lib/url.js";

const PAGE = 500;
const MOST_LINES = 5000;

export class Logs {
  #box = $("#log");
  #lines = $("#log-lines");
  #following = $("#log-follow");
  #earlier = $("#log-earlier");
  #loader = new Refresher(() => this.#load());
  #jobId = null;
  #query = {};
  #stream = null;
  #behind = false;

  constructor() {
    const filter = () => {
      keepInUrl({ search: $("#log-search").value, worker: $("#log-worker").value });
      this.#loader.now();
    };
    $("#log-search").value = inUrl("search") ?? "";
    $("#log-search").addEventListener("input", debounced(filter));
    $("#log-worker").addEventListener("change", filter);
    this.#following.addEventListener("change", () => this.#keepUp());
    this.#earlier.addEventListener("click", () => this.#loadEarlier().catch(report));
    this.#box.addEventListener("scroll", () => {
      const { scrollHeight, scrollTop, clientHeight } = this.#box;
      if (scrollHeight - scrollTop - clientHeight > 40) this.#following.checked = false;
    });
  }

  show(job, history) {
    const workers = new Set([...history.lanes, ...job.workers].map(({ id }) => id));
    offerFilter($("#log-worker"), "All workers", workers, inUrl("worker"));
    if (this.#jobId) return;
    this.#jobId = job.id;
    this.#loader.now();
  }

  hide() {
    this.#jobId = null;
    this.#stream?.stop();
  }

  async #load() {
    this.#stream?.stop();
    if (!this.#jobId) return;
    const query = { search: inUrl("search"), worker: inUrl("worker") };
    $("#log-download").href = address(`/jobs/${this.#jobId}/export/logs.txt`, query);
    const { items } = await api(`/jobs/${this.#jobId}/logs`, { query: { ...query, tail: PAGE } });
    if (!this.#jobId) return;
    [this.#query, this.#behind, this.#following.checked] = [query, false, true];
    this.#lines.replaceChildren();
    this.#earlier.hidden = items.length < PAGE;
    this.#append(items);
    const handlers = { logs: (lines) => this.#append(lines) };
    this.#stream = follow(
      this.#jobId,
      { ...query, include: "logs" },
      handlers,
      `0-${items.at(-1)?.id ?? 0}-0`,
    );
  }

  async #loadEarlier() {
    const first = this.#lines.firstChild;
    const query = { ...this.#query, tail: PAGE, before: first.dataset.id };
    const { items } = await api(`/jobs/${this.#jobId}/logs`, { query });
    if (first !== this.#lines.firstChild) return; // asked twice, or the filter changed meanwhile
    const top = first.offsetTop - this.#box.scrollTop;
    this.#following.checked = false;
    this.#lines.prepend(...items.map((line) => this.#line(line)));
    this.#earlier.hidden = items.length < PAGE;
    this.#box.scrollTop = first.offsetTop - top;
    this.#note();
  }

  #append(lines) {
    this.#lines.append(...lines.map((line) => this.#line(line)));
    // Lines are never taken from under a reader, so a flood has to wait for them instead.
    if (!this.#following.checked && this.#lines.childElementCount > 4 * MOST_LINES) {
      this.#behind = true;
      this.#stream.stop();
    }
    this.#keepUp();
    this.#note();
  }

  #keepUp() {
    if (!this.#following.checked) return;
    if (this.#behind) this.#loader.now();
    for (let extra = this.#lines.childElementCount - MOST_LINES; extra > 0; extra--) {
      this.#lines.firstChild.remove();
      this.#earlier.hidden = false;
    }
    this.#box.scrollTop = this.#box.scrollHeight;
  }

  #note() {
    const first = Number(this.#lines.firstChild?.dataset.id);
    const filtered = this.#query.search || this.#query.worker;
    let note = null;
    if (this.#behind) note = "New lines are on hold. Tick Follow to jump to the newest.";
    else if (!first)
      note = filtered ? "No line matches." : "Nothing printed yet. The script's output shows here.";
    else if (first > 1 && !filtered && this.#earlier.hidden)
      note = "Earlier lines were rotated out.";
    say($("#log-note"), note);
  }

  #line({ id, time, worker, text }) {
    const shown = marked(withoutColour(text), this.#query.search);
    return h(
      "div",
      { "data-id": id },
      h("time.wide-only", moment(epoch(time))),
      h("b", worker),
      h("span", shown),
    );
  }
}

function marked(text, search) {
  if (!search) return text;
  const pattern = new RegExp(`(${search.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  return text.split(pattern).map((part, i) => (i % 2 ? h("mark", part) : part));
}
