"""Changes to transformers' classes, made as they are imported."""

import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from surefoot.adapters.job import Job, Rank, require_version, unsupported
from surefoot.adapters.transformers import private
from surefoot.adapters.transformers.events import Events
from surefoot.adapters.transformers.training import Training
from surefoot.training.errors import TrainingError

OLDEST = 5, 3
_STEPS_IN_BACKWARD = ("lomo", "layerwise")  # in the names of optimisers


def adapt_arguments(module: Any, job: Job) -> None:
    arguments, rank = module.TrainingArguments, Rank(job)
    post_init = arguments.__post_init__

    @wraps(post_init)
    def checking(self: Any) -> None:
        _refuse_arguments(self)
        post_init(self)

    arguments.__post_init__ = checking
    arguments.process_index = arguments.local_process_index = property(lambda _: rank)


def _refuse_arguments(args: Any) -> None:
    require_version("transformers", sys.modules["transformers"].__version__, OLDEST)
    names = {"deepspeed": "DeepSpeed", "fsdp": "FSDP", "parallelism_config": "parallelism_config"}
    for setting, name in (names | {"auto_find_batch_size": "auto_find_batch_size"}).items():
        if getattr(args, setting, None):
            raise unsupported(name, f"Remove {setting} from the training arguments")
    if any(sign in str(args.optim).lower() for sign in _STEPS_IN_BACKWARD):
        raise unsupported(f"{args.optim}, which steps within the backward pass", "Change optim")


def adapt_trainer(module: Any, job: Job) -> None:
    trainer = module.Trainer
    init, train = trainer.__init__, trainer.train
    leads = property(lambda _: job.is_leader(), lambda _, __: None)
    module.TrainerState.is_world_process_zero = module.TrainerState.is_local_process_zero = leads
    accelerator = sys.modules["accelerate"].Accelerator
    accelerator.is_main_process = accelerator.is_local_main_process = leads

    @wraps(init)
    def set_up(self: Any, *arguments: Any, **keywords: Any) -> None:
        job.has_trainer = True
        with job.running():
            init(self, *arguments, **keywords)
            _prepare(self, module, job)

    @wraps(train)
    def train_on_pool(
        self: Any,
        resume_from_checkpoint: Any = None,
        trial: Any = None,
        *more: Any,
        **keywords: Any,
    ) -> Any:
        if trial is not None:
            raise unsupported("hyperparameter_search", "Put the search in the job's spec")
        with job.running(trainer=self):
            path = job.first_workers_checkpoint(lambda: _find(self, resume_from_checkpoint))
            return Training(job, self, trainer).run(
                lambda: train(self, path, None, *more, **keywords)
            )

    trainer.__init__, trainer.train = set_up, train_on_pool
    for name in ("evaluate", "predict", "save_model"):
        setattr(trainer, name, job.around(getattr(trainer, name)))
    trainer.evaluation_loop = _agreeing(job, trainer.evaluation_loop)


def _prepare(trainer: Any, module: Any, job: Job) -> None:
    args, device = trainer.args, job.session.config.device
    if args.device.type != device.type:
        raise TrainingError(
            f"The script's Trainer uses the {args.device.type}, but the job's worker has the "
            f"{device.type}. Change use_cpu in the script, or resources.gpu in the spec."
        )
    if trainer.is_model_parallel:
        raise unsupported("a model that is spread over several devices", "Remove device_map")
    private.use_one_gpu(args)
    Path(args.output_dir).mkdir(parents=True, exist_ok=True)
    job.check_folder("output_dir", args.output_dir)
    for callback in list(trainer.callback_handler.callbacks):
        # A bar would not survive its leader, and SIGTERM is for Surefoot to answer.
        if type(callback).__name__ in ("ProgressCallback", "JITCheckpointCallback"):
            trainer.remove_callback(callback)
            if type(callback).__name__ == "ProgressCallback":
                trainer.add_callback(module.PrinterCallback)
    trainer.callback_handler.call_event = Events(job, trainer.callback_handler)


def _find(trainer: Any, checkpoint: Any) -> Any:
    if checkpoint is True:
        last = sys.modules["transformers.trainer_utils"].get_last_checkpoint
        if (checkpoint := last(trainer.args.output_dir)) is None:
            raise TrainingError(
                f"resume_from_checkpoint is True, but {trainer.args.output_dir} has no checkpoint. "
                "Remove it: Surefoot resumes the job by itself."
            )
    return checkpoint or None


def _agreeing(job: Job, evaluation_loop: Callable[..., Any]) -> Callable[..., Any]:
    """Each worker evaluates by itself, and all go on with the leader's figures."""

    @wraps(evaluation_loop)
    def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        job.end_block()
        output = evaluation_loop(self, *arguments, **keywords)
        own = {name: it for name, it in output.metrics.items() if type(it) is float}
        output.metrics.update(job.agree("an evaluation's metrics", own))
        return output

    return call
