// The pieces that several pages show.

import { $, h, say } from "./dom.js";
import { ago, epoch, moment, NONE } from "./format.js";

export const badge = (label, tone = label) => h("span.badge", { "data-tone": tone }, label);

export function bar(share, tone = null) {
  const width = 100 * Math.min(1, Math.max(0, share || 0));
  return h("span.bar", { "data-tone": tone }, h("span", { style: `width: ${width.toFixed(1)}%` }));
}

export const swatch = (colour) => h("span.swatch", { style: `background: var(--${colour})` });

export const minor = (...children) => h("div.minor", children);

export const empty = (title, ...help) => h("div.empty", h("h2", title), help);

export const card = (title, body, aside) =>
  h("section.card", h("header", h("h2", title), aside), body);

export const figure = (label, value, ...below) =>
  h("div", h("dt", label), h("dd", h("strong", value), below));

export const action = (name, label, style = "") =>
  h("button", { type: "button", class: style, "data-action": name, "data-key": name }, label);

export function when(timestamp) {
  if (!timestamp) return NONE;
  const time = epoch(timestamp);
  return h("time", { datetime: timestamp, title: moment(time) }, ago(time));
}

export const jobLink = (id, name) => h("a.name", { href: `/jobs/${id}`, title: name }, name);

/**
 * Each column is {title, cell(row), style, sort}. `sorted` is a column's `sort`, after a "-" if
 * descending; a click on a heading is for the page to handle. With `stacks`, a narrow window
 * shows each row as a block, where it would otherwise scroll sideways.
 */
export function table(columns, rows, { key, sorted = "", stacks = false } = {}) {
  const shown = columns.filter(Boolean);
  const heading = ({ title, style, sort }) => {
    const direction = { [sort]: "ascending", [`-${sort}`]: "descending" }[sorted];
    const next = sorted === sort ? `-${sort}` : sort;
    const label = sort ? h("button.sort", { type: "button", "data-sort": next }, title) : title;
    return h("th", { scope: "col", class: style, "aria-sort": direction }, label);
  };
  const line = (row) =>
    h(
      "tr",
      { "data-key": key?.(row) },
      shown.map(({ title, cell, style }) =>
        h("td", { class: style, "data-title": title }, [cell(row) ?? NONE]),
      ),
    );
  const head = h("thead", h("tr", shown.map(heading)));
  return h("div.scroll", h(stacks ? "table.stacks" : "table", head, h("tbody", rows.map(line))));
}

export const facts = (pairs) =>
  h(
    "dl.facts",
    pairs.filter(Boolean).map(([label, value]) => [h("dt", label), h("dd", [value ?? NONE])]),
  );

/** Opens a dialog, which closes once `act(fields)` succeeds and otherwise shows why it did not. */
export function ask(dialog, act, values = {}) {
  const form = $("form", dialog);
  const refusal = $("[role=alert]", form);
  const confirm = $("[type=submit]", form);
  for (const [name, value] of Object.entries(values)) form.elements[name].value = value;
  say(refusal, null);
  $("[data-close]", form).onclick = () => dialog.close();
  form.onsubmit = async (event) => {
    event.preventDefault();
    confirm.disabled = true;
    try {
      await act(Object.fromEntries(new FormData(form)));
      dialog.close();
    } catch (error) {
      say(refusal, error.message);
    }
    confirm.disabled = false;
  };
  dialog.showModal();
}
