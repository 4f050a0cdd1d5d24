"""Every use of torch's private API, so that a new release of torch has one file to check."""

import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data.dataloader import _BaseDataLoaderIter


@dataclass(frozen=True, slots=True)
class BufferSlot:
    """Where a module keeps a buffer. The forward pass may put another tensor there, or None."""

    module: nn.Module
    key: str

    def get(self) -> Tensor | None:
        return self.module._buffers[self.key]

    def set(self, tensor: Tensor | None) -> None:
        self.module._buffers[self.key] = tensor

    @property
    def persistent(self) -> bool:
        """Whether the module's `state_dict` holds it."""
        return self.key not in self.module._non_persistent_buffers_set


def buffer_slots(module: nn.Module) -> Iterator[BufferSlot]:
    """Unlike `named_buffers`, with those that are None."""
    return (BufferSlot(module, key) for key in module._buffers)


def uncompiled(thing: Any) -> Any:
    """The module that `torch.compile` has wrapped, or else the thing itself."""
    return getattr(thing, "_orig_mod", thing)


def module_versions(module: nn.Module) -> dict[str, Any]:
    return dict(getattr(module.state_dict(), "_metadata", {}))


def set_module_versions(state_dict: OrderedDict[str, Any], versions: Any) -> None:
    vars(state_dict)["_metadata"] = versions


def inner_schedulers(scheduler: Any) -> Sequence[Any]:
    """Those of a `SequentialLR` or a `ChainedScheduler`."""
    return getattr(scheduler, "_schedulers", ())


def scheduler_steps(scheduler: Any) -> int:
    """How often it has stepped. A ChainedScheduler keeps no count of its own."""
    own = getattr(scheduler, "last_epoch", None)
    return scheduler_steps(inner_schedulers(scheduler)[0]) if own is None else own


def storage_use_count(tensor: Tensor) -> int:
    """Rises with each tensor that views the same memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """On a GPU, in a few kernels for all."""
    torch._foreach_copy_(targets, sources)


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A COO tensor's indices and values, even if it is not coalesced."""
    return tensor._indices(), tensor._values()


def new_gloo_group(
    store: dist.Store, rank: int, size: int, host: str, connect: timedelta, transfer: timedelta
) -> Any:
    """On the interface that has the address `host`. The last two are timeouts."""
    gloo: Any = dist.ProcessGroupGloo
    # Or each member's address would come with a number for every other member.
    os.environ["GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER"] = "1"
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=host)]
    options._timeout = connect
    options._threads = 2
    group = gloo(store, rank, size, options)
    group._set_default_timeout(transfer)
    return group


def nccl_options(timeout: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return options


def all_gather_into(group: Any, everyone: Tensor, mine: Tensor) -> Any:
    """Starts it on a process group that `torch.distributed` does not know, and returns its work."""
    return group._allgather_base(everyone, mine)


def version(tensor: Tensor) -> int:
    """Rises with each change in place, except through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def batches_drawn(iterator: object) -> int | None:
    """None unless it is a `DataLoader`'s."""
    return iterator._num_yielded if isinstance(iterator, _BaseDataLoaderIter) else None


COMPILED_PREFIX = "_orig_mod."  # in the names of a compiled module's tensors
# Keys of a module's `__dict__`.
MODULE_TENSORS = frozenset({"_parameters", "_buffers", "_non_persistent_buffers_set"})
MODULE_HOOKS = frozenset(key for key in vars(nn.Module()) if "hook" in key)


def gradient_hooks(parameter: Tensor) -> list[dict[int, Any]]:
    """Those from before and after it is added to `.grad`, where autograd reads them."""
    return [it for it in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks) if it]


def divisor_of(node: Any) -> float | None:
    """If this node of a graph divides by a constant that the script wrote."""
    other = node._saved_other if node.name().startswith("DivBackward") else None
    if isinstance(other, Tensor):
        return float(other) if not (other.dim() or other.requires_grad) else None
    return other


def memory_id(tensor: Tensor) -> int:
    """The same for all views of one tensor."""
    return tensor.untyped_storage()._cdata


class OperatorWatch(TorchDispatchMode):
    """Within it, every operator that torch runs goes through `run`, in the backward pass too."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import dynamo, which takes a second

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs or {})
        declared, given = op._schema.arguments, dict(kwargs or {})
        given |= {it.name: value for it, value in zip(declared, args, strict=False)}
        written = [it.name for it in declared if it.alias_info and it.alias_info.is_write]

        def call() -> Any:
            positional = [given[it.name] for it in declared[: len(args)]]
            return op(*positional, **{name: given[name] for name in kwargs or ()})

        return self.run(op._schema.name.rpartition(":")[2], given, written, call)

    def run(self, name: str, arguments: dict[str, Any], written: list[str], call: Any) -> Any:
        """`call()` runs the operator on `arguments` as they are then."""
        raise NotImplementedError


@dataclass(frozen=True)
class Schema:
    """Of one of torch's operators."""

    name: str
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    returns: int  # how many values
    returns_new: bool  # a value that is not one of its arguments
    is_view: bool
    changes_shape: bool
    is_random: bool

    @staticmethod
    @cache
    def of(op: Any) -> "Schema":
        declared, returned = op._schema.arguments, op._schema.returns
        return Schema(
            name=op._schema.name.rpartition(":")[2],
            arguments=tuple(it.name for it in declared),
            written=tuple(it.name for it in declared if it.alias_info and it.alias_info.is_write),
            returns=len(returned),
            returns_new=any(it.alias_info is None for it in returned),
            is_view=op.is_view,
            changes_shape=torch.Tag.inplace_view in op.tags,
            is_random=torch.Tag.nondeterministic_seeded in op.tags,
        )


NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
IS_PARAMETER = "_is_param"  # the attribute by which a subclass of Tensor passes for a Parameter


def tensor_without_memory(cls: Any, like: Tensor, device: torch.device) -> Any:
    """All operators on it go to the class's `__torch_dispatch__`."""
    tensor = cls._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def allow_foreach(cls: type[Tensor]) -> None:
    """So that clipping takes the kernels that it takes for plain tensors."""
    _foreach_utils._foreach_supported_types.append(cls)


def swap_contents(tensor: Tensor, other: Tensor) -> None:
    """Their classes and memory. Unlike `swap_tensors`, it leaves attributes and hooks in place."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    if before is not None:
        tensor._backward_hooks = before
    if after is not None:
        tensor._post_accumulate_grad_hooks = after


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def has_step_hooks(optimizer: Any) -> bool:
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def put_step_hooks_innermost(optimizer: Any, before: int, after: int) -> None:
    """By the ids of their handles."""
    optimizer._optimizer_step_pre_hooks.move_to_end(before)
    optimizer._optimizer_step_post_hooks.move_to_end(after, last=False)


def stop_compiling() -> None:
    """For the rest of this process, what `torch.compile` wraps runs as written."""
    torch.compiler.set_stance("force_eager")


def uncompiled_calls() -> AbstractContextManager[object]:
    """Within it, what `torch.compile` has wrapped runs as written, and nothing is compiled."""
    loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if loaded else nullcontext()


# The kernels behind F.cross_entropy and F.nll_loss, which look them up at each call.
_LOSSES = {name: getattr(torch._C._nn, name) for name in ("cross_entropy_loss", "nll_loss_nd")}
_MEAN = 1
MeanWatcher = Callable[[Tensor, Tensor, Tensor, Tensor | None, int], Tensor]
_watchers: list[MeanWatcher] = []


def _watched(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(scores: Tensor, targets: Tensor, *more: Any, **keywords: Any) -> Tensor:
        mean = kernel(scores, targets, *more, **keywords)
        if torch.compiler.is_compiling() or type(mean) is not Tensor or len(more) < 3:
            return mean
        if more[1] != _MEAN or not _watchers or torch._C._functorch.is_batchedtensor(mean):
            return mean
        return _watchers[-1](mean, scores, targets, more[0], more[2])

    return call


_WATCHED = {name: _watched(kernel) for name, kernel in _LOSSES.items()}


@contextmanager
def watching_cross_entropy(watcher: MeanWatcher) -> Iterator[None]:
    """`watcher` gets each mean, with its scores, targets, class weights and `ignore_index`.

    What it returns takes the mean's place. The graph has the divisor too, but not under `no_grad`.
    """
    _watchers.append(watcher)
    vars(torch._C._nn).update(_WATCHED)
    try:
        yield
    finally:
        _watchers.remove(watcher)
        if not _watchers:
            vars(torch._C._nn).update(_LOSSES)


def is_profiling() -> bool:
    return bool(torch.autograd.profiler._is_profiler_enabled)
