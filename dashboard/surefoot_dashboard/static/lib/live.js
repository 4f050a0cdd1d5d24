// Keeping a page up to date. A hidden tab asks for nothing, and catches up when it is shown.

import { passing, report, request, resolved, Unreachable } from "./api.js";
import { parse } from "./json.js";

const RETRY = 1500;
const SILENCE = 25_000; // the server pings an idle stream every 15 s
const AFTER_THE_END = 4000; // a finished job may be resumed

/** Runs `work` one call at a time: when asked, after a failure, and every `seconds` if given. */
export class Refresher {
  #work;
  #seconds;
  #timer;
  #due = Infinity;
  #restUntil = 0;
  #running = false;
  #asked = null;

  constructor(work, seconds = null) {
    this.#work = work;
    this.#seconds = seconds;
    document.addEventListener("visibilitychange", () => this.#schedule(this.#due));
  }

  /** For what a user did. */
  now() {
    this.#asked = "now";
    this.#schedule(0);
  }

  /** For new data. It rests between calls, and for longer when they are slow. */
  soon() {
    this.#asked ??= "soon";
    this.#schedule(this.#restUntil);
  }

  #schedule(due) {
    if (this.#running) return;
    clearTimeout(this.#timer);
    this.#due = Math.min(this.#due, due);
    if (this.#due === Infinity || document.hidden) return;
    this.#timer = setTimeout(() => this.#run(), Math.max(0, this.#due - performance.now()));
  }

  async #run() {
    [this.#running, this.#asked, this.#due] = [true, null, Infinity];
    const began = performance.now();
    let wait = this.#seconds ? 1000 * this.#seconds : Infinity;
    try {
      await this.#work();
      resolved(this);
    } catch (error) {
      report(error, this);
      wait = passing(error) ? RETRY : Infinity;
    }
    const ended = performance.now();
    this.#restUntil = ended + Math.min(10_000, Math.max(700, 4 * (ended - began)));
    this.#running = false;
    this.#schedule({ now: 0, soon: this.#restUntil }[this.#asked] ?? ended + wait);
  }
}

/** A job's event stream, resumed from the last message whenever it breaks. */
export function follow(jobId, query, handlers, cursor = "0-0-0") {
  const stopped = new AbortController();
  let reading = null;
  let timer;

  async function read(own) {
    let wait = RETRY;
    let watchdog;
    const heard = () => {
      clearTimeout(watchdog);
      watchdog = setTimeout(() => {
        report(new Unreachable(), stopped);
        own.abort();
      }, SILENCE);
    };
    try {
      heard();
      const options = { query: { ...query, cursor }, signal: own.signal };
      const response = await request(`/jobs/${encodeURIComponent(jobId)}/stream`, options);
      resolved(stopped);
      for await (const { event, id, data } of messages(response.body, heard)) {
        if (own.signal.aborted) break;
        cursor = id;
        if (event === "end") wait = AFTER_THE_END;
        else handlers[event]?.(parse(data));
      }
    } catch (error) {
      if (!own.signal.aborted) {
        report(error, stopped);
        if (!passing(error)) return own.abort();
      }
    } finally {
      clearTimeout(watchdog);
    }
    if (reading === own) timer = setTimeout(restart, wait);
  }

  // A browser has six connections to a server, so idle tabs must not each hold one.
  function restart() {
    clearTimeout(timer);
    reading?.abort();
    reading = document.hidden || stopped.signal.aborted ? null : new AbortController();
    if (reading) read(reading);
  }

  document.addEventListener("visibilitychange", restart, { signal: stopped.signal });
  restart();
  return {
    restart,
    stop() {
      stopped.abort();
      restart();
    },
  };
}

// EventSource would hide both the status of a refusal and the pings that show a live connection.
async function* messages(body, heard) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    heard();
    const blocks = (rest + value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      const fields = block.split("\n").map((line) => line.match(/^(\w*):? ?(.*)$/s).slice(1));
      const message = Object.fromEntries(fields);
      if (message.event) yield message;
    }
  }
}
