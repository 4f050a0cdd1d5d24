"""The few private parts of transformers that the adapter needs."""

from collections.abc import Callable
from typing import Any

TRACK_TOKENS, RUN_EPOCH = "_track_num_input_tokens", "_run_epoch"


def run_epoch(trainer: Any, skipped: Callable[[], int], **keywords: Any) -> Any:
    """Before 5.27.1, a short last step is taken only if the loop has counted all batches itself."""

    class Length(int):
        __hash__ = int.__hash__

        def __eq__(self, counted: Any) -> bool:
            return bool(counted + skipped() == int(self))

    keywords["steps_in_epoch"] = Length(keywords["steps_in_epoch"])
    return getattr(type(trainer), RUN_EPOCH)(trainer, **keywords)


def use_one_gpu(args: Any) -> None:
    """Where it sees several, it would wrap the model in DataParallel."""
    args._n_gpu = min(args.n_gpu, 1)


def counts_items_itself(trainer: Any, base: type) -> bool:
    """Then its count for a step need not be the sum of those for the micro-batches."""
    methods = ("get_batch_samples", "_get_num_items_in_batch")
    return any(getattr(type(trainer), it) is not getattr(base, it) for it in methods)


def tokens_in(trainer: Any, inputs: Any) -> int:
    state = trainer.state
    before, track = state.num_input_tokens_seen, getattr(type(trainer), TRACK_TOKENS)
    track(trainer, inputs)
    seen, state.num_input_tokens_seen = state.num_input_tokens_seen - before, before
    return seen


def forget_setup(callback: Any) -> None:
    """A tracker's callback that has been set up on a follower has connected to nothing."""
    if hasattr(callback, "_initialized"):
        callback._initialized = False


def plain_loader(loader: Any) -> Any:
    """The plain `DataLoader` within Accelerate's."""
    return getattr(loader, "base_dataloader", loader)
