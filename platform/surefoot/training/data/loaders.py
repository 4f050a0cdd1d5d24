"""Takes a `DataLoader`, or the keywords that stand for one, apart into a `Batching`."""

from typing import Any

from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from surefoot.training.data.batching import Batching
from surefoot.training.data.mixing import is_stream
from surefoot.training.data.samplers import Sampling
from surefoot.training.errors import TrainingError

_OF_A_LOADER = ("batch_size", "shuffle", "drop_last", "collate_fn", "sampler", "batch_sampler")


def batching_for(dataset: Any, given: dict[str, Any], training: bool) -> Batching:
    """`given` has the keywords of `run.steps` or `run.evaluate`, with None for those left out."""
    settings = {key: value for key, value in given.items() if value is not None}
    if isinstance(dataset, DataLoader):
        dataset, settings = dataset.dataset, _with_loader(dataset, settings)
    generator = settings.pop("generator", None)
    sampler, batch_sampler = settings.pop("sampler", None), settings.pop("batch_sampler", None)
    if batch_sampler is not None:
        _refuse_beside("batch_sampler", settings | {"sampler": sampler}, "sampler", "batch_size")
        _refuse_beside("batch_sampler", settings, "shuffle", "drop_last", "contiguous")
        size = getattr(batch_sampler, "batch_size", None)
        settings["batch_size"] = size if isinstance(size, int) else settings.get("micro_batch_size")
        settings["sampling"] = Sampling(batch_sampler, True, generator)
    elif sampler is not None:
        _refuse_beside("sampler", settings, "shuffle", "contiguous")
        settings["sampling"] = Sampling(sampler, False, generator)
    if "sampling" in settings and is_stream(dataset):
        raise TrainingError(f"A sampler needs indexing, but {type(dataset).__name__} is a stream.")
    if "micro_batch_size" not in settings:
        raise TrainingError("Give micro_batch_size: how many samples the model gets at a time.")
    if "batch_size" not in settings and training:
        raise TrainingError("Give batch_size, the samples in a step; or a DataLoader.")
    settings.setdefault("batch_size", settings["micro_batch_size"])
    settings.setdefault("shuffle", training)
    return Batching(dataset, **settings)


def _refuse_beside(keyword: str, settings: dict[str, Any], *others: str) -> None:
    for other in others:
        if settings.get(other) not in (None, False):
            raise TrainingError(f"{keyword} cannot be used with {other}, as in a DataLoader.")


def _with_loader(loader: Any, settings: dict[str, Any]) -> dict[str, Any]:
    name, owner = type(loader).__name__, type(loader).__iter__.__module__
    if not owner.startswith(("torch.", "torchdata.")):
        raise TrainingError(
            f"{name} has an __iter__ of its own, which Surefoot would not run. Pass a plain "
            "DataLoader, and do the rest in its collate_fn or in loss_fn."
        )
    if loader.batch_sampler is None:
        raise TrainingError(
            "With batch_size=None, this DataLoader hides the samples, so Surefoot cannot cut its "
            "batches. Give it a batch_size or a batch_sampler, and a collate_fn if it needs one."
        )
    own = {"collate_fn": loader.collate_fn, **_order_of(loader)}
    for key in _OF_A_LOADER:
        if key in settings and settings[key] is not own.get(key) and settings[key] != own.get(key):
            raise TrainingError(f"Set {key} in the DataLoader, or pass its dataset in its place.")
    defaults = {"loader_workers": loader.num_workers, "worker_init_fn": loader.worker_init_fn}
    if loader.batch_size is not None:
        defaults["micro_batch_size"] = loader.batch_size
    return defaults | settings | own


def _order_of(loader: Any) -> dict[str, Any]:
    sampler, batches = loader.sampler, loader.batch_sampler
    if loader.batch_size is None:
        if type(batches) is not BatchSampler:
            return {"batch_sampler": batches, "generator": loader.generator}
        sampler = batches.sampler
    cut = {"batch_size": batches.batch_size, "drop_last": batches.drop_last}
    if is_stream(loader.dataset):
        return cut
    of_all = getattr(sampler, "data_source", None) is loader.dataset
    if of_all and type(sampler) is SequentialSampler:
        return cut | {"shuffle": False}
    plain = of_all and type(sampler) is RandomSampler and len(sampler) == len(loader.dataset)
    if plain and not sampler.replacement and sampler.generator is None:
        return cut | {"shuffle": True}
    return cut | {"sampler": sampler, "generator": loader.generator}
