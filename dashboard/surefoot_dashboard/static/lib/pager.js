// A long list, fifty rows at a time.

import { h, on } from "./dom.js";
import { inUrl, keepInUrl } from "./url.js";

const ROWS = 50;

export class Pager {
  #number = /^[1-9]\d{0,6}$/.test(inUrl("page")) ? Number(inUrl("page")) : 1;
  #turned;

  constructor(root, turned) {
    this.#turned = turned;
    on(root, "click", "[data-page]", ({ dataset }) => this.turnTo(Number(dataset.page)));
  }

  get query() {
    return { offset: (this.#number - 1) * ROWS, limit: ROWS };
  }

  turnTo(number) {
    this.#number = number;
    keepInUrl({ page: number > 1 && number });
    this.#turned();
  }

  /** Turns back from a page that is past the list's end, and says whether it had to. */
  overshot({ items, total }) {
    if (items.length || this.#number === 1) return false;
    this.turnTo(Math.min(this.#number - 1, Math.ceil(total / ROWS) || 1));
    return true;
  }

  buttons({ next }) {
    const number = this.#number;
    const turn = (label, to, able) =>
      h("button", { type: "button", "data-page": to, disabled: !able }, label);
    if (!next && number === 1) return null;
    return [turn("Previous", number - 1, number > 1), turn("Next", number + 1, next)];
  }
}
