"""What a Lightning script may ask for, and what cannot work."""

from inspect import signature
from typing import Any

from surefoot.adapters.job import Job, unsupported
from surefoot.training.errors import TrainingError

_REPLACED = ("auto", "ddp", "single")  # how the names of strategies begin
_CALLBACKS = (
    "StochasticWeightAveraging",
    "GradientAccumulationScheduler",
    "LearningRateFinder",
    "BatchSizeFinder",
)


def devices_of_recipe(job: Job, settings: dict[str, Any]) -> int:
    """Given the keywords of `Trainer`."""
    strategy = settings.get("strategy", "auto")
    name = strategy if isinstance(strategy, str) else type(strategy).__name__
    if not name.lower().startswith(_REPLACED):
        raise unsupported(f"the strategy {name}", "Remove it")
    asked = settings.get("devices", "auto")
    if isinstance(asked, str) and asked not in ("auto", "-1"):
        asked = asked.strip(",").split(",") if "," in asked else int(asked)
    each = len(asked) if isinstance(asked, list | tuple) else asked if isinstance(asked, int) else 1
    own = max(each, 1) * settings.get("num_nodes", 1)
    if own > 1 and job.devices not in (None, own):
        raise TrainingError(
            f"The script asks for {own} devices, but trainer.devices is {job.devices}. Remove one."
        )
    devices = job.devices or own
    if devices > 1 and settings.get("sync_batchnorm"):
        raise unsupported("sync_batchnorm, as BatchNorm sees one micro-batch", "Remove it")
    return devices


def refuse_module(pl: Any, module: Any) -> None:
    if not module.automatic_optimization:
        raise unsupported("manual optimisation", "Port the loop to the library")
    if type(module).backward is not pl.LightningModule.backward:
        raise unsupported("a LightningModule with a backward of its own", "Remove that")
    if "dataloader_iter" in signature(module.training_step).parameters:
        raise unsupported("a training_step that takes dataloader_iter", "Take a batch")


def refuse_settings(trainer: Any) -> None:
    if trainer.reload_dataloaders_every_n_epochs:
        raise unsupported("reload_dataloaders_every_n_epochs", "Call fit once for each loader")
    for callback in trainer.callbacks:
        if names := {cls.__name__ for cls in type(callback).__mro__} & set(_CALLBACKS):
            raise unsupported(f"the callback {min(names)}", "Remove it")
