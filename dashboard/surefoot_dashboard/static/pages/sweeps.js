// The list of sweeps.

import { api } from "../lib/api.js";
import { $, h, render } from "../lib/dom.js";
import { count, number } from "../lib/format.js";
import { Refresher } from "../lib/live.js";
import { Pager } from "../lib/pager.js";
import { aim, bestSoFar, trialProgress, trialsOver } from "../lib/sweeps.js";
import { badge, empty, minor, table, when } from "../lib/widgets.js";

const pager = new Pager($("#sweeps"), () => list.now());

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
    cell: (sweep) => [h("strong", number(sweep.best?.value)), minor(aim(sweep), bestSoFar(sweep))],
  },
  { title: "Method", style: "wide-only", cell: ({ spec }) => spec.search.method },
  { title: "Owner", style: "wide-only", cell: ({ owner }) => owner },
  { title: "Submitted", style: "muted wide-only", cell: ({ created_at }) => when(created_at) },
];

const list = new Refresher(async () => {
  const page = await api("/sweeps", { query: pager.query });
  if (pager.overshot(page)) return;
  const paged = pager.buttons(page);
  const footer = paged && h("footer", paged);
  const help = h(
    "p",
    "A spec with a ",
    h("code", "search"),
    " section runs many trials, and finds the params that do best.",
  );
  const rows = h(
    "div.card",
    table(columns, page.items, { key: ({ id }) => id, stacks: true }),
    footer,
  );
  render($("#sweeps"), page.items.length || paged ? rows : empty("No sweeps yet", help));
}, 2);

list.now();
