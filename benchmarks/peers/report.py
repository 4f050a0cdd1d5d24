"""Figures as medians, spread, ratios and verdicts."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, median, stdev
from typing import Any, NamedTuple

from benchmarks.peers.measures import UNITS, Row
from benchmarks.peers.trials import Figures
from benchmarks.peers.turns import take_turns


class Case(NamedTuple):
    trial: str
    model: str
    system: str
    link: str = ""


Results = dict[Case, list[Figures]]
Summary = dict[str, Any]


def summarise(row: Row, results: Results) -> Summary:
    def values(system: str, model: str) -> list[float]:
        case = Case(row.trial.__name__, model, system, row.link)
        return [figures[row.figure] for figures in results.get(case, [])]

    def meets(value: float, target: float) -> bool:
        return value >= target if row.more_is_better else value <= target

    systems = {}
    for system in row.systems:
        found = [value * UNITS.get(row.unit, 1) for value in values(system, row.model)]
        if row.per is not None:
            base = values(system, row.per)
            found = [value / median(base) for value in found] if base else []
        if found:
            systems[system] = {"median": median(found), "values": found}
    if subject := systems.get(row.systems[0]):
        if row.limit is not None:
            subject |= {"target": row.limit, "met": meets(subject["median"], row.limit)}
        for system, entry in systems.items():
            if entry is not subject and entry["median"] > 0:
                entry["ratio"] = subject["median"] / entry["median"]
                if row.trial is take_turns and row.per is None:
                    entry |= _by_round(subject["values"], entry["values"])
                if target := row.ratios.get(system):
                    entry |= {"target": target, "met": meets(entry["ratio"], target)}
    named = ("measure", "title", "model", "unit", "more_is_better")
    return {**{name: getattr(row, name) for name in named}, "systems": systems}


def _by_round(ours: list[float], theirs: list[float]) -> dict[str, float]:
    """Each turn is set against the other system's in the same round, so that drift cancels out."""
    logs = [math.log(one / other) for one, other in zip(ours, theirs, strict=True)]
    ratio = math.exp(fmean(logs))
    return {"ratio": ratio, "error": ratio * stdev(logs) / math.sqrt(len(logs))}


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(summaries: Sequence[Summary]) -> Iterator[str]:
    yield "A ratio is the first system's median over that line's. One of steps is the geometric"
    yield "mean over the rounds of turns, with its standard error."
    for summary in summaries:
        yield f"\n{summary['title']}, {summary['model']} ({summary['unit']})"
        for system, entry in summary["systems"].items():
            values = entry["values"]
            spread = f"{figure(min(values))} to {figure(max(values))}" if values[1:] else "one run"
            ratio = f"ratio {entry['ratio']:.3f}" if "ratio" in entry else ""
            ratio += f" ± {entry['error']:.3f}" if "error" in entry else ""
            line = f"  {system:<25}{figure(entry['median']):>8}   {spread:<20}{ratio:<22}"
            if "target" in entry:
                bound = "at least" if summary["more_is_better"] else "at most"
                line += f"{'met' if entry['met'] else 'MISSED'}: {bound} {entry['target']:.3g}"
            yield line.rstrip()


def unequal_work(results: Results) -> list[str]:
    """An early loss that differs would show that the systems are not doing the same training."""
    losses: dict[str, dict[str, float]] = defaultdict(dict)
    for case, runs in results.items():
        if "loss" in runs[0] and case.system != "no-communication":
            # BatchNorm sees one micro-batch at a time.
            work = case.model + ", one batch per worker" * case.system.endswith("one-batch")
            losses[work][f"{case.system} {case.link}"] = median(it["loss"] for it in runs)
    return [
        f"The systems' losses on {model} differ, so their work does: {found}"
        for model, found in losses.items()
        if not all(abs(loss - min(found.values())) < 1e-4 for loss in found.values())
    ]
