"""Changes to Lightning's classes, made as it is imported."""

from collections.abc import Callable
from functools import partial, wraps
from inspect import signature
from pathlib import Path
from typing import Any

from surefoot.adapters.job import Job, Rank, require_version
from surefoot.adapters.lightning import logged, private
from surefoot.adapters.lightning.fit import Fit
from surefoot.adapters.lightning.refusals import devices_of_recipe, refuse_module
from surefoot.adapters.lightning.strategy import adapt_strategy
from surefoot.torch_private import uncompiled
from surefoot.training.errors import TrainingError

OLDEST = 2, 4
_NOT_CHARTED = ("loss", "epoch", "step")  # the job has each step's own


def adapt(pl: Any, job: Job) -> None:
    init, fit = pl.Trainer.__init__, pl.Trainer.fit

    @wraps(init)
    def set_up(self: Any, **settings: Any) -> None:
        require_version(pl.__name__.partition(".")[0], pl.__version__, OLDEST)
        job.has_trainer, devices = True, devices_of_recipe(job, settings)
        pl.utilities.rank_zero_only.rank = Rank(job)
        with job.running():
            init(self, **settings | _for_one_worker(pl, job, settings))
            _prepare(job, self, devices)

    @wraps(fit)
    def fit_on_pool(self: Any, *arguments: Any, **keywords: Any) -> None:
        call = signature(fit).bind(self, *arguments, **keywords)
        if isinstance(module := uncompiled(call.arguments["model"]), pl.LightningModule):
            refuse_module(pl, module)
        with job.running(trainer=self):
            given = call.arguments.get("ckpt_path")
            call.arguments["ckpt_path"] = job.first_workers_checkpoint(lambda: given)
            _share_log_folders(pl, job, self)
            self.strategy.fit = Fit(pl, job, self)
            self.fit_loop.run = partial(
                self.strategy.fit.run_loop, partial(type(self.fit_loop).run, self.fit_loop)
            )
            fit(*call.args, **call.kwargs)

    pl.Trainer.__init__, pl.Trainer.fit = set_up, fit_on_pool
    pl.Trainer.num_devices = pl.Trainer.world_size
    for name in ("validate", "test", "predict", "save_checkpoint"):
        setattr(pl.Trainer, name, job.around(getattr(pl.Trainer, name)))
    logged.intercept(pl)
    private.replace_fetcher(pl, lambda trainer: trainer.strategy.fit.fetcher)


def _for_one_worker(pl: Any, job: Job, settings: dict[str, Any]) -> dict[str, Any]:
    """A progress bar would not survive its leader, and the job has its own."""
    given = settings.get("callbacks") or []
    callbacks = given if isinstance(given, list | tuple) else [given]
    accelerator = settings.get("accelerator", "auto")
    return {
        "accelerator": job.session.config.device.type if accelerator == "auto" else accelerator,
        "strategy": "auto",
        "devices": 1,
        "num_nodes": 1,
        "sync_batchnorm": False,
        "enable_progress_bar": False,
        "callbacks": [it for it in callbacks if not isinstance(it, pl.callbacks.ProgressBar)],
    }


def _prepare(job: Job, trainer: Any, devices: int) -> None:
    used, device = trainer.strategy.root_device.type, job.session.config.device.type
    if used != device:
        raise TrainingError(
            f"The script's Trainer uses the {used}, but the job's worker has the {device}. Change "
            "accelerator in the script, or resources.gpu in the spec."
        )
    adapt_strategy(trainer.strategy, job, devices)
    trainer.precision_plugin.backward = lambda *_, **__: None
    private.leave_signals_alone(trainer)
    private.wrap_logging(trainer, partial(_log_metrics, job, trainer))
    private.wrap_validation_check(trainer, partial(_validation_is_due, job, trainer))
    job.check_folder("default_root_dir", trainer.default_root_dir)
    for folder in filter(None, (getattr(it, "dirpath", None) for it in trainer.callbacks)):
        job.check_folder("dirpath", folder)


def _share_log_folders(pl: Any, job: Job, trainer: Any) -> None:
    """Each worker would take the next version that is free."""
    kinds = pl.loggers.TensorBoardLogger, pl.loggers.CSVLogger
    loggers = [it for it in trainer.loggers if isinstance(it, kinds)]
    for logger, version in zip(
        loggers, job.once(lambda: [it.version for it in loggers]), strict=True
    ):
        private.fix_version(logger, version)
        if "://" not in logger.log_dir:
            Path(logger.log_dir).mkdir(parents=True, exist_ok=True)


def _validation_is_due(job: Job, trainer: Any, check: Callable[[Any], bool], fetcher: Any) -> bool:
    """Workers' clocks differ, and a hook of the script's may have looked at one."""
    if trainer.strategy.fit.hooks.are_own:
        trainer.should_stop = job.agree("stopping", bool(trainer.should_stop))
    due = check(fetcher)
    return job.agree("a validation", due) if private.validates_by_clock(trainer) else due


def _log_metrics(
    job: Job, trainer: Any, log: Callable[..., None], metrics: dict[str, Any], step: Any = None
) -> None:
    if step is None:  # or it is one batch of an evaluation
        if not trainer.training:
            private.agree_on_results(trainer, partial(job.agree, "an evaluation's metrics"))
        job.log({name: it for name, it in metrics.items() if name not in _NOT_CHARTED})
        trainer.should_stop = job.agree("stopping", bool(trainer.should_stop))
    log(metrics, step)
    if metrics:
        for logger in trainer.loggers:
            private.flush(logger)
    job.end_block()
