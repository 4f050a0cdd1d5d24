// The list of sweeps.

import { api } from "../lib/api.js";
import { $, h, on, render } from "../lib/dom.js";
import { count, number } from "../lib/format.js";
import { Refresher } from "../lib/live.js";
import { aim, trialProgress, trialsOver } from "../lib/sweeps.js";
import { badge, empty, minor, table, when } from "../lib/widgets.js";

const cursors = [];
let next = null;

const columns = [
  {
    title: "Name",
    cell: ({ id, name }) => [
      h("a.name", { href: `/sweeps/${id}`, title: name }, name),
      minor(h("code", id)),
    ],
  },
  {
    title: "State",
    style: "reason",
    cell: ({ state, reason }) => [badge(state), h("div.minor", { title: reason }, reason)],
  },
  {
    title: "Trials",
    style: "meter",
    cell: (sweep) => [
      `${count(trialsOver(sweep))} / ${count(sweep.total_trials)}`,
      trialProgress(sweep),
    ],
  },
  {
    title: "Best",
    style: "number",
    cell: (sweep) => [h("strong", number(sweep.best?.value)), minor(aim(sweep))],
  },
  { title: "Method", style: "wide-only", cell: ({ spec }) => spec.search.method },
  { title: "Owner", style: "wide-only", cell: ({ owner }) => owner },
  { title: "Submitted", style: "muted wide-only", cell: ({ created_at }) => when(created_at) },
];

const list = new Refresher(async () => {
  const page = await api("/sweeps", { query: { limit: 50, cursor: cursors.at(-1) } });
  next = page.next;
  const turn = (label, to, able) =>
    h("button", { type: "button", "data-turn": to, disabled: !able }, label);
  const paged = next || cursors.length > 0;
  const footer =
    paged && h("footer", turn("Previous", "back", cursors.length), turn("Next", "on", next));
  const help = h(
    "p",
    "A spec with a ",
    h("code", "search"),
    " section runs many trials, and finds the params that do best.",
  );
  const rows = h("div.card", table(columns, page.items, { key: ({ id }) => id }), footer);
  render($("#sweeps"), page.items.length || paged ? rows : empty("No sweeps yet", help));
}, 2);

on($("#sweeps"), "click", "[data-turn]", ({ dataset }) => {
  if (dataset.turn === "back") cursors.pop();
  else if (cursors.at(-1) !== next) cursors.push(next);
  list.now();
});
list.now();
