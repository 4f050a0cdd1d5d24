"""The table: which trial gives each row, for which systems, and what Surefoot aims at."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from benchmarks.peers import trials
from benchmarks.peers.on_hosts import LINKS
from benchmarks.peers.turns import take_turns

PEERS = ("torchrun", "ray-train", "torchft")
UNITS = {"s": 1, "ms": 1e3, "MB": 1e-6, "%": 100}  # any other is shown as measured


@dataclass(frozen=True)
class Row:
    measure: str
    title: str
    unit: str
    trial: Callable[..., object]
    figure: str
    model: str
    systems: tuple[str, ...]  # the first is compared with each of the others
    ratios: Mapping[str, float] = field(default_factory=dict)  # targets, against those others
    limit: float | None = None  # a target for the first one's own figure, in `unit`
    more_is_better: bool = False
    per: str | None = None  # a model by whose figure this one's is divided
    once: bool = False  # too long to repeat by default
    link: str = ""  # between the workers' hosts; without one they share a host


def _steps(
    measure: str, title: str, model: str, systems: tuple[str, ...], target: float, link: str = ""
) -> Row:
    """The target is for the first system against the second."""
    ratios = {systems[1]: target}
    return Row(measure, title, "ms", take_turns, "step", model, systems, ratios, link=link)


_ALL, _PAIR, _LIVE = ("surefoot", *PEERS), ("surefoot", "torchrun"), ("surefoot", "torchft")
_SAVERS = ("surefoot", "memory-copy", "torchrun")
_LEAN = {"torchrun": 1.15}
_TIMED = "mlp", "transformer", "cnn"

# fmt: off
ROWS = [
    *(
        _steps("step", "Time per step", model,
            ("surefoot", "ddp-one-batch", *PEERS, "no-communication"), 1.1)
        for model in _TIMED
    ),
    *(
        _steps("one-batch", "Time per step with one batch per worker", model,
            ("surefoot-one-batch", "ddp-one-batch"), 0.85 if model == "mlp" else 1)
        for model in _TIMED
    ),
    *(
        _steps("exact", "Time per step with one batch per worker, in exact mode", model,
            ("surefoot-exact-one-batch", "ddp-one-batch"), 1.03)
        for model in _TIMED
    ),
    *(
        _steps("hosts", f"Time per step on separate hosts, {link}{mode}", model,
            (system, "torchrun"), target, link)
        for link in LINKS
        for system, mode, target in (("surefoot", "", 1.03), ("surefoot-exact", ", exact", 1.1))
        for model in _TIMED
    ),
    Row("kill", "Kill to the next new step", "s", trials.kill, "stall", "mlp", _ALL,
        {"torchft": 1 / 2, "torchrun": 1 / 15, "ray-train": 1 / 40}),
    Row("kill", "Finished steps done again after a kill", "steps", trials.kill, "redone", "mlp",
        _ALL),
    *(
        Row("resize", f"Pause of a planned {change}", "steps", trials.resize, f"{change}_steps",
            "mlp", _LIVE, limit=2)
        for change in ("grow", "shrink")
    ),
    Row("churn", "Throughput kept with a kill every 15 s", "%", trials.churn, "kept", "mlp", _ALL,
        dict.fromkeys(PEERS, 1), limit=85, more_is_better=True, once=True),
    Row("churn", "Throughput with a kill every 15 s", "batches/s", trials.churn, "throughput",
        "mlp", _ALL, dict.fromkeys(PEERS, 1.1), more_is_better=True, once=True),
    Row("start", "Submit to the first step", "s", trials.start, "start", "mlp", _ALL,
        {"torchrun": 1}),
    *(
        Row("checkpoint", "Training blocked by a checkpoint", "ms", trials.checkpoint, "blocked",
            model, _SAVERS, {"memory-copy": 2}, once=True)
        for model in ("mlp", "mlp-24m")
    ),
    Row("checkpoint", "Delay of the next step, background work included", "ms", trials.checkpoint,
        "delay", "mlp-24m", _SAVERS, once=True),
    *(
        Row("memory", "Peak memory per worker", "MB", trials.memory, "peak", model, _PAIR, _LEAN,
            once=True)
        for model in ("mlp", "mlp-100m")
    ),
    Row("memory", "Peak memory per worker, with checkpoints", "MB", trials.checkpoint, "peak",
        "mlp-24m", _PAIR, {"torchrun": 1.25}, once=True),
    # The allocator takes memory from the system in pieces, so none at all is too much to ask.
    Row("growth", "A worker's growth over 10,000 steps", "MB", trials.growth, "worker", "mlp-tiny",
        ("surefoot",), limit=2, once=True),
    Row("growth", "The server's and Ray's growth meanwhile", "MB", trials.growth, "service",
        "mlp-tiny", ("surefoot",), once=True),
    Row("scale", "Time per step at ten times the parameters", "times", take_turns, "step",
        "mlp-24m", _PAIR, limit=11, per="mlp", once=True),
    Row("scale", "Kill to the next new step at ten times the parameters", "times", trials.kill,
        "stall", "mlp-24m", ("surefoot",), limit=11, per="mlp", once=True),
    Row("scale", "Time blocked by a checkpoint at ten times the parameters", "times",
        trials.checkpoint, "blocked", "mlp-24m", _SAVERS, limit=11, per="mlp", once=True),
]
# fmt: on

MEASURES = tuple(dict.fromkeys(row.measure for row in ROWS))
MODELS = tuple(dict.fromkeys(row.model for row in ROWS))
NEED_TWO_WORKERS = (trials.kill, trials.resize, trials.churn)
