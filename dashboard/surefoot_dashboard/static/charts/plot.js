// The one module that talks to plotly.js. Its basic bundle has only scatter, bar and pie traces.

import { h, render } from "../lib/dom.js";

const CONFIG = { displayModeBar: false, doubleClick: false, showTips: false };
const MARGIN = { l: 58, r: 18, t: 8, b: 28, autoexpand: false };
const KEYS = {
  "+": [0.25, -0.25],
  "=": [0.25, -0.25],
  "-": [-0.5, 0.5],
  ArrowLeft: [-0.25, -0.25],
  ArrowRight: [0.25, 0.25],
};

let loading;

/** It is large, so it loads beside the page's data and not before it. */
export function plotly() {
  loading ??= new Promise((resolve) => {
    const load = () => {
      const src = new URL("../vendor/plotly-basic.min.js", import.meta.url);
      const script = h("script", { src });
      script.onload = () => resolve(globalThis.Plotly);
      script.onerror = () => setTimeout(load, 2000);
      document.head.append(script);
    };
    load();
  });
  return loading;
}

/** Every string of a user's that plotly shows goes through this, since it reads tags in them. */
export const plain = (text) => text.replace(/[&<>%$]/g, (mark) => `&#${mark.charCodeAt(0)};`);

export const colour = (name) =>
  getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

export const axis = (options) => ({
  gridcolor: colour("grid"),
  zeroline: false,
  fixedrange: true,
  ...options,
});

/** With room for the digits of the vertical axes' ticks. */
function marginFor(layout) {
  const digits = Object.entries(layout)
    .filter(([key]) => key.startsWith("yaxis"))
    .map(([, { tickformat }]) => Number(tickformat?.match(/\d+/) ?? 0));
  return { ...MARGIN, l: MARGIN.l + 7 * (Math.max(5, ...digits) - 5) };
}

/**
 * A chart that follows its element's size and the theme.
 *
 * `build(width)` returns {traces, layout}. Given `zoom(range)`, the chart zooms sideways by mouse
 * and keyboard. Given `explain(x, y, xPerPixel)`, it shows that beside the pointer.
 */
export class Plot {
  #element;
  #canvas = h("div.canvas");
  #rule = h("div.rule", { hidden: true });
  #tip = h("div.tip", { hidden: true });
  #options;
  #range = null;
  #margin = MARGIN;
  #dragging = false;
  #wanted = false;

  constructor(element, options) {
    [this.#element, this.#options] = [element, options];
    element.append(this.#canvas, this.#rule, this.#tip);
    element.role = "img";
    const again = () => this.#wanted && this.draw();
    new ResizeObserver(() => this.#resized() && again()).observe(element);
    addEventListener("themechange", again);
    if (options.explain) {
      element.addEventListener("pointermove", (event) => this.#explain(event));
      element.addEventListener("pointerleave", () => this.#showTip(false));
    }
    if (options.zoom) {
      element.tabIndex = 0;
      element.setAttribute("aria-keyshortcuts", "Plus - ArrowLeft ArrowRight 0");
      element.addEventListener("keydown", (event) => this.#key(event));
      element.addEventListener("pointerdown", (event) => event.button === 0 && this.#drag());
    }
  }

  async draw() {
    this.#wanted = true;
    const Plotly = await plotly();
    if (this.#dragging || !this.#element.clientWidth) return;
    const { traces, layout } = this.#options.build(this.#element.clientWidth);
    const first = !this.#canvas.layout;
    this.#range = layout.xaxis.range && [...layout.xaxis.range];
    this.#margin = marginFor(layout);
    const whole = {
      width: this.#element.clientWidth,
      height: this.#element.clientHeight,
      margin: { ...this.#margin },
      paper_bgcolor: "rgba(0, 0, 0, 0)",
      plot_bgcolor: "rgba(0, 0, 0, 0)",
      font: {
        family: getComputedStyle(document.body).fontFamily,
        size: 11,
        color: colour("muted"),
      },
      showlegend: false,
      hovermode: false,
      ...layout,
    };
    const drawn = Plotly.react(this.#canvas, traces, whole, CONFIG);
    if (first && this.#options.zoom) this.#listen();
    await drawn;
  }

  #resized() {
    const { width, height } = this.#canvas.layout ?? {};
    return width !== this.#element.clientWidth || height !== this.#element.clientHeight;
  }

  #listen() {
    this.#canvas.on("plotly_doubleclick", () => this.#options.zoom(null));
    this.#canvas.on("plotly_relayout", (change) => {
      const range = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
      if (range.every(Number.isFinite)) this.#options.zoom(range.sort((a, b) => a - b));
    });
  }

  // New points must not redraw a chart under the pointer that is selecting a range on it.
  #drag() {
    this.#dragging = true;
    const ended = new AbortController();
    const release = () => {
      ended.abort();
      this.#dragging = false;
      setTimeout(() => this.draw(), 400); // after a possible second click
    };
    for (const type of ["pointerup", "pointercancel"]) {
      addEventListener(type, release, { signal: ended.signal });
    }
  }

  #key(event) {
    const shift = KEYS[event.key];
    if (!this.#range || event.ctrlKey || event.metaKey || event.altKey) return;
    if (!shift && event.key !== "0") return;
    event.preventDefault();
    const [from, to] = this.#range;
    this.#range = shift && [from + shift[0] * (to - from), to + shift[1] * (to - from)];
    this.#options.zoom(this.#range ?? null);
  }

  #explain({ clientX, clientY }) {
    const box = this.#element.getBoundingClientRect();
    const [left, width] = [clientX - box.left, box.width - this.#margin.l - MARGIN.r];
    const share = (left - this.#margin.l) / width;
    if (!this.#range || this.#dragging || share < -0.02 || share > 1.02)
      return this.#showTip(false);
    const [from, to] = this.#range;
    const height = 1 - (clientY - box.top - MARGIN.t) / (box.height - MARGIN.t - MARGIN.b);
    const content = this.#options.explain(from + share * (to - from), height, (to - from) / width);
    render(this.#tip, content);
    this.#showTip(Boolean(content));
    this.#rule.style.left = `${left}px`;
    const size = this.#tip.getBoundingClientRect();
    const fits = clientX + size.width + 30 < innerWidth;
    this.#tip.style.left = `${Math.max(4, fits ? clientX + 16 : clientX - size.width - 16)}px`;
    this.#tip.style.top = `${Math.max(4, Math.min(clientY + 16, innerHeight - size.height - 4))}px`;
  }

  #showTip(shown) {
    this.#tip.hidden = !shown;
    this.#rule.hidden = !shown;
  }
}
