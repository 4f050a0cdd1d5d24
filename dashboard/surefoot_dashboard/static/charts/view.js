// How the charts are shown. The address has all of it; the browser remembers the main controls too.

import { $ } from "../lib/dom.js";
import { allInUrl, inUrl, keepInUrl, rangeInUrl } from "../lib/url.js";

const DEFAULTS = { axis: "step", smoothing: 0.6, log: false, trim: false };

function asked() {
  if (!inUrl("axis")) return { ...DEFAULTS, ...JSON.parse(localStorage.getItem("charts")) };
  const smoothing = inUrl("smoothing") ?? DEFAULTS.smoothing;
  return { axis: inUrl("axis"), smoothing, log: inUrl("log"), trim: inUrl("trim") };
}

export class View extends EventTarget {
  zoom = { step: rangeInUrl("steps"), time: rangeInUrl("seconds") };
  /** By name: the charts whose scale is not that of the others, and those that fill the row. */
  flipped = new Set(allInUrl("flipped"));
  wide = new Set(allInUrl("wide"));
  controls = $("#chart-controls");

  constructor() {
    super();
    const { axis, smoothing, log, trim } = asked();
    $(`[name=axis][value=${axis === "time" ? "time" : "step"}]`, this.controls).checked = true;
    this.#input("smoothing").value = smoothing;
    this.#input("filter").value = inUrl("filter") ?? "";
    this.#input("log").checked = log;
    this.#input("trim").checked = trim;
    this.#read();
    if (Object.entries(DEFAULTS).some(([name, value]) => this[name] !== value)) this.#keep();
    this.controls.addEventListener("input", ({ target }) => {
      if (target.name === "log") this.flipped.clear();
      localStorage.setItem("charts", JSON.stringify(this.#read()));
      if (target.type !== "range") this.#keep(); // browsers limit how often an address may change
      this.dispatchEvent(new Event("change"));
    });
    this.#input("smoothing").addEventListener("change", () => this.#keep());
  }

  isLog(name) {
    return this.log !== this.flipped.has(name);
  }

  zoomTo(axis, range) {
    this.zoom[axis] = range;
    this.#keep();
    this.dispatchEvent(new Event("change"));
  }

  /** Puts a chart's name into `flipped` or `wide`, or takes it out. */
  toggle(names, name) {
    if (!names.delete(name)) names.add(name);
    this.#keep();
    this.dispatchEvent(new Event("change"));
  }

  #input(name) {
    return $(`[name=${name}]`, this.controls);
  }

  #read() {
    const chosen = {
      axis: $("[name=axis]:checked", this.controls).value,
      smoothing: this.#input("smoothing").valueAsNumber,
      log: this.#input("log").checked,
      trim: this.#input("trim").checked,
    };
    Object.assign(this, chosen, { filter: this.#input("filter").value.trim().toLowerCase() });
    $("output", this.controls).value = this.smoothing.toFixed(2);
    return chosen;
  }

  #keep() {
    const { axis, smoothing, log, trim, filter, zoom } = this;
    const charts = { flipped: [...this.flipped], wide: [...this.wide] };
    keepInUrl({
      axis,
      smoothing,
      log,
      trim,
      filter,
      steps: zoom.step,
      seconds: zoom.time,
      ...charts,
    });
  }
}
