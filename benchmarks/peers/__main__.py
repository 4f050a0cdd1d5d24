"""Surefoot through a real server, beside torchrun, Ray Train and torchft on the same work.

Steps are timed in turns of a second, and other trials take turns by the run. Long trials run once,
unless --repeats is given.
Run it from the repository's root, on Linux, on a quiet machine. It exits with 1 if a run failed
or the systems' losses differ; a missed target is only reported.
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.peers import chart, report, trials
from benchmarks.peers.environments import REQUIREMENTS, python_of
from benchmarks.peers.measures import MEASURES, MODELS, NEED_TWO_WORKERS, ROWS, Row
from benchmarks.peers.on_hosts import running_on
from benchmarks.peers.report import Case, Results
from benchmarks.peers.runs import Plan, Run, RunFailed
from benchmarks.peers.systems import SYSTEMS, running, serving
from benchmarks.peers.trials import Figures
from benchmarks.peers.turns import take_turns
from surefoot_harness import hosts

_REPEATS = 3
_TURN_SECONDS = 1.0


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
    add = parser.add_argument
    for flag, choices in (("--measures", MEASURES), ("--systems", SYSTEMS), ("--models", MODELS)):
        add(flag, nargs="+", choices=choices, default=choices, metavar="", help=", ".join(choices))
    add("--repeats", type=int, help=f"default: {_REPEATS}")
    add("--rounds", type=int, default=25, help="of turns, in which steps are timed (default: 25)")
    add("--workers", type=int, choices=(1, 2, 4, 8), help="default: 2, or 1 on a single GPU")
    add("--micro-batches", type=int, choices=(2, 4, 8, 16, 32), default=8, help="in a step")
    add("--cpu", action="store_true", help="leave CUDA devices unused")
    add("--quick", action="store_true", help="one short run of each, to see that it works")
    add("--json", type=Path, metavar="PATH", help="write every figure of every run here")
    add("--chart", type=Path, metavar="PATH", help="write an SVG here")
    add("--install", action="store_true", help="only install the peers, which needs the network")
    options = parser.parse_args()
    options.gpus = [] if options.cpu or options.install else find_gpus()
    options.workers = options.workers or min(2, len(options.gpus) or 2)
    if options.workers > min(options.micro_batches, len(options.gpus) or options.workers):
        parser.error("each worker needs a micro-batch, and a GPU of its own unless --cpu is given")
    if options.rounds < 2:
        parser.error("a standard error needs two rounds")
    return options


def find_gpus() -> list[str]:
    """Asked of another process, so that this one holds neither torch nor a device."""
    names = "print(cuda.get_device_name(number))"
    code = f"from torch import cuda\nfor number in range(cuda.device_count()): {names}"
    return subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()


def describe_machine(gpus: Sequence[str]) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    cpus = f"{len(os.sched_getaffinity(0))} cores of {next(names, platform.machine())}"
    devices = f", {len(gpus)} of {gpus[0]}" if gpus else ""
    return f"{cpus}{devices}; torch {version('torch')}, Ray {version('ray')}."


def schedule(rows: Sequence[Row], options: argparse.Namespace) -> Iterator[Case]:
    """Rows share runs. Each repeat starts with another system, so that drift falls on all."""
    groups: dict[tuple[str, str, str], dict[str, int]] = defaultdict(dict)
    for row in rows:
        repeats = options.repeats or (1 if row.once or options.quick else _REPEATS)
        for model in filter(None, (row.per, row.model)):
            group = groups[row.trial.__name__, model, row.link]
            for system in (system for system in row.systems if system in options.systems):
                group[system] = max(repeats, group.get(system, 0))
    for repeat in range(options.repeats or _REPEATS):
        for (trial, model, link), group in groups.items():
            systems = [system for system, repeats in group.items() if repeat < repeats]
            for turn in range(len(systems)):
                yield Case(trial, model, systems[(turn + repeat) % len(systems)], link)


def time_steps(
    cases: Sequence[Case], base: Plan, options: argparse.Namespace
) -> Iterator[tuple[Case, list[Figures] | RunFailed]]:
    rounds, seconds = (2, 0.5) if options.quick else (options.rounds, _TURN_SECONDS)
    for model, link in dict.fromkeys((case.model, case.link) for case in cases):
        playing = {it.system: it for it in cases if (it.model, it.link) == (model, link)}
        plan = replace(base, model=model)
        with hosts.Hosts() if link else nullcontext() as network:
            start = partial(running, plan=plan, server=None)
            if network is not None:
                start = partial(running_on, network, link, plan)
            try:
                turns = take_turns(start, list(playing), rounds, seconds)
                yield from ((case, turns[system]) for system, case in playing.items())
            except RunFailed as error:
                yield Case(take_turns.__name__, model, "all", link), error


def run_trials(
    cases: Sequence[Case], base: Plan, options: argparse.Namespace
) -> Iterator[tuple[Case, list[Figures] | RunFailed]]:
    def start(case: Case, **changes: Any) -> AbstractContextManager[Run]:
        return running(case.system, replace(base, model=case.model, **changes), server)

    served = any(case.system.startswith("surefoot") for case in cases)
    with serving(base) if served else nullcontext() as server:
        for case in cases:
            bench = trials.Bench(partial(start, case), case.system, base.workers, options.quick)
            try:
                yield case, [getattr(trials, case.trial)(bench)]
            except RunFailed as error:
                yield case, error


def measure(cases: Sequence[Case], options: argparse.Namespace) -> tuple[Results, list[str]]:
    results: Results = defaultdict(list)
    problems = []
    base = Plan("", options.workers, options.workers, options.micro_batches, bool(options.gpus))
    timed = [case for case in cases if case.trial == take_turns.__name__]
    others = [case for case in cases if case not in timed]
    for case, runs in chain(time_steps(timed, base, options), run_trials(others, base, options)):
        if isinstance(runs, RunFailed):
            problems.append(f"{' '.join(case).strip()} failed. {runs}")
            told = "failed"
        else:
            results[case] += runs
            told = ", ".join(f"{name} {median(run[name] for run in runs):.4g}" for name in runs[0])
        print(f"{' '.join(case).strip()}: {told}", file=sys.stderr)
    return results, problems + report.unequal_work(results)


def main() -> int:
    options = parse()
    rows = [
        row
        for row in ROWS
        if row.measure in options.measures
        and row.model in options.models
        and (options.workers > 1 or row.trial not in NEED_TWO_WORKERS)
    ]
    lack = "--cpu" if options.gpus else hosts.why_not()
    if lack and any(row.link for row in rows):
        print(f"Steps on separate hosts are left out, as they need {lack}.", file=sys.stderr)
        rows = [row for row in rows if not row.link]
    cases = list(schedule(rows, options))
    if not cases:
        sys.exit("No measure fits that choice of systems, models and workers.")
    for peer in sorted(REQUIREMENTS.keys() & {case.system for case in cases}):
        python_of(peer)
    if options.install:
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that nothing is left running
    results, problems = measure(cases, options)
    summaries = [found for row in rows if (found := report.summarise(row, results))["systems"]]
    setting = f"Workers: {options.workers}, on {describe_machine(options.gpus)}"
    if options.quick:
        setting += " Cut short by --quick."
    print(setting, *report.table(summaries), *problems, sep="\n")
    if options.json:
        runs = [{**case._asdict(), "runs": figures} for case, figures in results.items()]
        whole = {"setting": setting, "rows": summaries, "trials": runs, "problems": problems}
        options.json.write_text(json.dumps(whole, indent=1))
    if options.chart:
        options.chart.write_text(chart.draw(summaries, setting))
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
