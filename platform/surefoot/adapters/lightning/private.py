"""The private parts of Lightning that the adapter needs, as no public hook reaches its loops."""

import csv
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from surefoot.training.forward import metrics

_FLAGS = (
    *("_restarting", "_loaded_from_state_dict", "_resuming_from_checkpoint", "_restart_stage"),
    *("_skip_next_val", "_has_run", "_batches_that_stepped"),
)
_OF_CONNECTOR = (
    *("_callback_metrics", "_logged_metrics", "_progress_bar_metrics"),
    *("_current_fx", "_first_loop_iter"),
)
_LOGGED_AS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx")
_OF_RESULT = ("cumulated_batch_size", "has_reset", "_forward_cache", "_computed", "_update_count")


def _loops(trainer: Any) -> list[Any]:
    epoch = trainer.fit_loop.epoch_loop
    return [trainer.fit_loop, epoch, epoch.val_loop, epoch.automatic_optimization]


def _counters(loop: Any) -> dict[str, Any]:
    return {name: it for name, it in vars(loop).items() if name.endswith("_progress")}


def loop_state(trainer: Any) -> dict[str, Any]:
    """Unlike Lightning's own checkpoint, this can be loaded in the middle of an epoch."""
    loops, epoch = _loops(trainer), trainer.fit_loop.epoch_loop
    return {
        "counters": [{n: it.state_dict() for n, it in _counters(loop).items()} for loop in loops],
        "flags": [{it: vars(loop)[it] for it in _FLAGS if it in vars(loop)} for loop in loops],
        "validated": dict(epoch.val_loop._seen_batches_per_dataloader),
        "metrics": {name: getattr(trainer._logger_connector, name) for name in _OF_CONNECTOR},
        "results": [_result_state(it) for it in epoch._results.values()],
    }


def _result_state(result: Any) -> dict[str, Any]:
    meta = result.meta
    return {
        "logged": {name: getattr(meta, name) for name in _LOGGED_AS}
        | {"enable_graph": meta.enable_graph, "metric_attribute": meta.metric_attribute}
        | {"rank_zero_only": meta.sync.rank_zero_only},
        "reduce": meta.reduce_fx.__name__,
        "value": result.value if result.is_tensor else None,
        "rest": {name: getattr(result, name) for name in _OF_RESULT if hasattr(result, name)},
    }


def load_loop_state(trainer: Any, state: dict[str, Any]) -> None:
    epoch = trainer.fit_loop.epoch_loop
    for loop, counters, flags in zip(
        _loops(trainer), state["counters"], state["flags"], strict=True
    ):
        vars(loop).update(flags)
        for name, counter in _counters(loop).items():
            counter.load_state_dict(counters[name])
    epoch.val_loop._seen_batches_per_dataloader = defaultdict(int, state["validated"])
    vars(trainer._logger_connector).update(state["metrics"])
    epoch._results.clear()
    for saved in state["results"]:
        logged, value = saved["logged"], saved["value"]
        if value is None:
            value = trainer.lightning_module.get_submodule(logged["metric_attribute"])
        how = {
            "reduce_fx": getattr(torch, saved["reduce"]),
            "sync_dist_fn": trainer.strategy.reduce,
        }
        epoch._results.log(value=value, batch_size=1, **logged, **how)
        vars(next(reversed(epoch._results.values()))).update(saved["rest"], value=value)


def agree_on_results(trainer: Any, agree: Callable[[Any], Any]) -> None:
    """At the end of an evaluation, before callbacks and schedulers read them."""
    done = {key: it for key, it in trainer._results.items() if it._computed is not None}
    for key, value in agree({key: it._computed for key, it in done.items()}).items():
        if key in done:
            done[key]._computed = value


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """`around` gets the method, and then its arguments."""
    method = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **keywords: around(method, *arguments, **keywords))


def wrap_logging(trainer: Any, around: Callable[..., Any]) -> None:
    wrap(trainer._logger_connector, "log_metrics", around)


def wrap_validation_check(trainer: Any, around: Callable[..., Any]) -> None:
    """It follows each batch."""
    wrap(trainer.fit_loop.epoch_loop, "_should_check_val_fx", around)


def validates_by_clock(trainer: Any) -> bool:
    return getattr(trainer, "_val_check_time_interval", None) is not None


def leave_signals_alone(trainer: Any) -> None:
    trainer._signal_connector.register_signal_handlers = lambda: None


def take_over_zeroing(trainer: Any) -> Callable[[int], None]:
    """Lightning zeroes after a step's first forward pass, by when its gradient is there already."""
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    loop._optimizer_zero_grad = lambda *_: None
    return lambda index: type(loop)._optimizer_zero_grad(loop, index, trainer.optimizers[0])


def replace_fetcher(pl: Any, choose: Callable[[Any], Any]) -> None:
    pl.loops.fit_loop._select_data_fetcher = lambda trainer, _: choose(trainer)


class _Length:
    def __init__(self, length: int | None) -> None:
        self._length = length

    def __len__(self) -> int:
        if self._length is None:
            raise NotImplementedError
        return self._length

    def reset(self) -> None:
        pass


def batches_in(combined: Any, limits: Any) -> int | None:
    """Without starting the loaders."""
    modes = sys.modules[type(combined).__module__]._SUPPORTED_MODES
    with suppress(TypeError, NotImplementedError):
        return len(modes[combined._mode]["iterator"](combined.flattened, limits))
    return None


def set_length(combined: Any, length: int | None) -> None:
    combined._iterator = _Length(length)


def unlimited(combined: Any) -> Any:
    return type(combined)(combined.iterables, combined._mode)


def to_device(trainer: Any, batch: Any, transfer: Callable[[Any], Any]) -> Any:
    batch = trainer.precision_plugin.convert_input(batch)
    return transfer(trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0))


@contextmanager
def keeping_hook_name(module: Any) -> Iterator[None]:
    """Lightning does not put it back after an exception."""
    name = module._current_fx_name
    try:
        yield
    finally:
        module._current_fx_name = name


def fix_version(logger: Any, version: Any) -> None:
    logger._version = version


def flush(logger: Any) -> None:
    writer: Any = getattr(logger, "_experiment", None)
    if hasattr(writer, "flush"):
        writer.flush()


def continue_csv(logger: Any) -> None:
    """A new writer knows nothing of the columns that the file has."""
    path = Path(logger.experiment.metrics_file_path)
    if path.exists():
        with path.open(newline="") as file:
            logger.experiment.metrics_keys = next(csv.reader(file), [])


def last_value_and_name(module: Any, metric: Any) -> tuple[Any, str]:
    return metrics.last_value(metric), next(n for n, it in module.named_modules() if it is metric)
