// How the charts are shown: the controls above them, which the browser remembers, and the zoom.

import { $ } from "../lib/dom.js";

const DEFAULTS = { axis: "step", smoothing: 0.6, log: false, trim: false };

export class View extends EventTarget {
  filter = "";
  zoom = { step: null, time: null };
  controls = $("#chart-controls");

  constructor() {
    super();
    Object.assign(this, DEFAULTS, JSON.parse(localStorage.getItem("charts")));
    $(`[name=axis][value=${this.axis}]`, this.controls).checked = true;
    this.#input("smoothing").value = this.smoothing;
    for (const name of ["log", "trim"]) this.#input(name).checked = this[name];
    this.#read();
    this.controls.addEventListener("input", () => this.#read());
  }

  zoomTo(axis, range) {
    this.zoom[axis] = range;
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
    localStorage.setItem("charts", JSON.stringify(chosen));
    Object.assign(this, chosen, { filter: this.#input("filter").value.trim().toLowerCase() });
    $("output", this.controls).value = this.smoothing.toFixed(2);
    this.dispatchEvent(new Event("change"));
  }
}
