// The workers' Python stacks, as last asked for. Each worker answers with an event.

import { $, h, render } from "../lib/dom.js";
import { card, when } from "../lib/widgets.js";

export function showStacks(events) {
  const asked = events.findLast(({ kind, data }) => kind === "inspection" && data.what === "stack");
  if (!asked) return;
  const answers = events.filter(({ kind, data }) => kind === "stack" && data.request === asked.id);
  const stacks = answers.map(({ worker, data }) =>
    h("pre", { tabindex: 0 }, h("strong", `Worker ${worker}\n`), data.stack),
  );
  const body = stacks.length ? stacks : h("p.prose.muted", "No worker has answered yet.");
  render($("#stacks"), card("Stacks", body, h("span.muted", when(asked.time))));
}
