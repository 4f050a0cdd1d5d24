"""A tensor of a sharded job. Every worker has one with the whole shape, and few have its values.

Each of torch's operators on it comes here. One that reads gets the whole values, from wherever they
are. One that writes runs where they are. So no code can take a part for the whole.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

from surefoot import torch_private
from surefoot.checkpoints.codec import Placeholder
from surefoot.torch_private import IS_PARAMETER, Schema
from surefoot.training.errors import TrainingError

PerTensor = Callable[[list[Tensor]], Sequence[Any]]  # gives a small result for each
_HALF = torch.float16, torch.bfloat16


class Owner(Protocol):
    """The workers among which a storage is held."""

    @property
    def computing(self) -> bool:
        """In code that not every worker runs, during which no shard changes."""

    def read(self, storages: list["ShardStorage"]) -> list[Tensor]: ...

    def before_write(self, storage: "ShardStorage") -> None: ...

    def per_tensor(
        self, fn: PerTensor, tensors: list["ShardedTensor"], what: str, by_script: bool
    ) -> list[Any]: ...

    def largest(self, value: Tensor, what: str) -> Tensor: ...


@dataclass(eq=False)
class ShardStorage:
    """The values behind a `ShardedTensor` and its views. Without an owner, this worker's alone."""

    name: str
    meta: Tensor  # dense, on the meta device
    device: torch.device
    local: Tensor | None = None
    load: Callable[[], Tensor] | None = None  # a copy, if they are on a disk
    save: Callable[[Tensor], None] | None = None
    owner: Owner | None = None
    number: int = -1  # the same on every worker
    shard: int = -1
    version: int = 0
    dropped: bool = False
    successor: "ShardStorage | None" = None  # the job's, once a joiner has it

    def here(self) -> Tensor:
        if self.local is not None:
            return self.local
        assert self.load is not None, self.name
        return self.load()

    def check(self) -> None:
        if self.dropped:
            raise TrainingError(
                f"The script uses {self.name} as it was in an earlier step, but no worker holds "
                "that any more, since the job is sharded. To keep a copy, call .clone() on it."
            )


@dataclass(frozen=True)
class View:
    of: ShardStorage
    meta: Tensor
    take: Callable[[Tensor], Tensor] | None = None  # None if it is the whole storage
    swapped: bool = False  # the same Python object was a plain tensor before

    @property
    def storage(self) -> ShardStorage:
        storage = self.of
        while storage.successor is not None:
            storage = storage.successor
        return storage

    def apply(self, values: Tensor) -> Tensor:
        return values if self.take is None else self.take(values)

    def then(self, step: Callable[[Tensor], Tensor], meta: Tensor) -> "View":
        whole = self.of.meta
        same = (meta.dtype, meta.shape, meta.stride()) == (whole.dtype, whole.shape, whole.stride())
        if same and not (meta.storage_offset() or meta.is_conj() or meta.is_neg()):
            return View(self.of, whole)
        return View(self.of, meta, lambda values: step(self.apply(values)))


class ShardedTensor(Placeholder):
    __torch_function__: Any = torch_private.NO_TORCH_FUNCTION
    shard_view: View

    @staticmethod
    def __new__(cls: Any, view: View) -> "ShardedTensor":
        with torch.inference_mode(False):  # a view must be of the same kind as its base
            tensor = torch_private.tensor_without_memory(cls, view.meta, view.of.device)
        tensor.shard_view = view
        return tensor

    def __init__(self, view: View) -> None:
        pass

    @classmethod
    def of(cls, storage: ShardStorage) -> "ShardedTensor":
        return cls(View(storage, storage.meta))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _dispatch(op, args, kwargs or {})

    def whole(self) -> Tensor:
        """It may be the holder's own tensor."""
        view = self.shard_view
        return view.apply(_read([view.storage])[view.storage])

    def shared_key(self) -> int | None:
        view = self.shard_view
        view.storage.check()
        return view.storage.number if view.storage.owner and view.take is None else None

    @property
    def data(self) -> Tensor:
        return ShardedTensor(replace(self.shard_view, swapped=False))

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, ShardedTensor):
            value = ShardedTensor.of(private(self.shard_view.storage.name, value))
        if not _same(self, value):
            become(self, value.shard_view)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if id(self) not in memo:
            memo[id(self)] = self._plain_copy(self.device)
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """By way of the host, since a file's tensors are all in memory at once."""
        return self._plain_copy(torch.device("cpu")).__reduce_ex__(protocol)

    def _plain_copy(self, device: torch.device) -> Tensor:
        values = self.whole().to(device, copy=True)
        if isinstance(self, nn.Parameter):
            return nn.Parameter(values, self.requires_grad)
        return values.requires_grad_(self.requires_grad)

    def tolist(self) -> Any:
        return self.whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.whole().clone().numpy(force=force)
        array.flags.writeable = False  # a change would reach no holder
        return array

    def __format__(self, spec: str) -> str:
        return format(self.whole(), spec)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"ShardedTensor({self.shard_view.storage.name}, {list(self.shape)}, {self.dtype})"

    def _own_memory(self) -> Tensor:
        storage = self.shard_view.storage
        if storage.owner is not None or storage.local is None:
            raise TrainingError(
                f"{storage.name} is sharded, so it has no memory of its own here. To save the "
                "model, use run.save(model, path). For anything else, call .clone() on it."
            )
        return self.shard_view.apply(storage.local)

    def data_ptr(self) -> int:
        return self._own_memory().data_ptr()

    def untyped_storage(self) -> Any:
        return self._own_memory().untyped_storage()

    def storage(self) -> Any:
        return self._own_memory().storage()

    def __dlpack__(self, **options: Any) -> Any:
        return self._own_memory().__dlpack__(**options)


torch_private.allow_foreach(ShardedTensor)


def meta_of(tensor: Tensor) -> Tensor:
    """Dense, and in the same order in memory."""
    like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return torch.empty_like(like)


def in_layout(tensor: Tensor, meta: Tensor) -> Tensor:
    if tensor.stride() == meta.stride():
        return tensor
    return torch.empty_like(meta, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def private(name: str, values: Tensor) -> ShardStorage:
    """For this worker alone, with the same memory."""
    meta = meta_of(values)
    return ShardStorage(name, meta, values.device, in_layout(values.detach(), meta))


def become(tensor: Tensor, view: View) -> None:
    """As `tensor.data = ...`. A plain tensor that was a `.grad` must be made that again."""
    other = ShardedTensor(view)
    if isinstance(tensor, ShardedTensor):
        cast(Any, Tensor.data).__set__(tensor, other)
        tensor.shard_view = replace(view, swapped=tensor.shard_view.swapped)
        return
    is_parameter, gradient = isinstance(tensor, nn.Parameter), tensor.grad
    torch_private.swap_contents(tensor, other.requires_grad_(tensor.requires_grad))
    vars(tensor).update({"shard_view": replace(view, swapped=True), IS_PARAMETER: is_parameter})
    tensor.grad = gradient if gradient is not None and gradient.device == tensor.device else None


def held(tensor: Tensor) -> Tensor | None:
    """Its values, if this worker has them."""
    if not isinstance(tensor, ShardedTensor):
        return tensor
    storage = tensor.shard_view.storage
    return None if storage.local is None else tensor.shard_view.apply(storage.local)


def per_tensor(
    fn: PerTensor, tensors: Iterable[Tensor], what: str, by_script: bool = False
) -> list[Any]:
    """`fn` runs where each tensor is. If any is sharded, all workers call this together."""
    listed = list(tensors)
    plain, shared, found = {}, {}, {}
    for place, tensor in enumerate(listed):
        if not isinstance(tensor, ShardedTensor):
            plain[place] = tensor
        elif (owner := tensor.shard_view.storage.owner) is not None:
            tensor.shard_view.storage.check()
            shared[place], their_owner = tensor, owner
        else:
            (found[place],) = fn([tensor.whole()])
    found.update(zip(plain, fn(list(plain.values())) if plain else (), strict=True))
    if shared:
        results = their_owner.per_tensor(fn, list(shared.values()), what, by_script)
        found.update(zip(shared, results, strict=True))
    return [found[place] for place in range(len(listed))]


def _dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    schema = Schema.of(op)
    if schema.is_view:
        # One such as `reshape` is a view only at times. It gets here whole in inference mode.
        composed = op.decompose(*args, **kwargs)
        return _view(op, args, kwargs) if composed is NotImplemented else composed
    if schema.name in _SPECIAL and (result := _SPECIAL[schema.name](op, args, kwargs)) is not None:
        return result[0]
    if schema.name.endswith("_like") or schema.name.startswith("new_"):
        like = args[0]  # whose values do not matter
        empty = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
        return op(empty, *args[1:], **kwargs)
    if not schema.written:
        return _run(op, args, kwargs, _read(sharded_in((args, kwargs))))
    if schema.name.startswith("_foreach_") and not schema.returns and "scalars" not in kwargs:
        for place in range(len(args[0])):  # so that only one tensor at a time is fetched
            one = partial(_item, place)
            own = [
                one(it) if n != 3 or _is_scalar(it) else it[place:][:1] for n, it in enumerate(args)
            ]
            _write(op, own, {key: one(it) for key, it in kwargs.items()})
        return None
    return _write(op, args, kwargs)


def _is_scalar(argument: Any) -> bool:
    """`addcmul`'s fourth may be one tensor with a number for each item."""
    return not isinstance(argument, Tensor)


def _item(place: int, argument: Any) -> Any:
    return [argument[place]] if isinstance(argument, list | tuple) else argument


def _view(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    view, rest = args[0].shard_view, args[1:]
    metas = op(view.meta, *rest, **kwargs)
    if isinstance(metas, Tensor):
        return ShardedTensor(view.then(lambda it: op(it, *rest, **kwargs), metas))

    def piece(place: int, values: Tensor) -> Tensor:
        return op(values, *rest, **kwargs)[place]

    return [ShardedTensor(view.then(partial(piece, n), meta)) for n, meta in enumerate(metas)]


def _write(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    schema = Schema.of(op)
    given = dict(zip(schema.arguments, args, strict=False)) | kwargs
    written = [it for it in _leaves([given.get(n) for n in schema.written]) if it is not None]
    targets, operands = sharded_in(written), sharded_in((args, kwargs))
    if targets and schema.changes_shape:
        raise TrainingError(
            f"{schema.name} cannot change the shape of {targets[0].name}, which is sharded. Give "
            "it a new tensor instead, as in weight.data = ..."
        )
    for storage in targets:
        _before_write(storage)
    # Random numbers are drawn on every worker, so that their generators stay alike.
    within_a_shard = len({it.shard for it in targets}) == 1 and targets[0].owner is not None
    if (
        within_a_shard
        and all(isinstance(it, ShardedTensor) for it in written)
        and not (schema.is_random or schema.returns_new)
    ):
        own = {it: it.local for it in operands if it.shard == targets[0].shard and not it.dropped}
        values = _read([it for it in operands if it not in own])
        if targets[0].local is not None:
            _run(op, args, kwargs, values | own)
        return tuple(written) if schema.returns > 1 else written[0] if schema.returns else None
    result = _run(op, args, kwargs, values := _read(operands))
    for storage in (it for it in targets if it.owner is None):
        if storage.save is not None:
            storage.save(values[storage])
        else:
            storage.local = values[storage]
    if schema.returns_new or not schema.returns:
        return result
    return tuple(written) if schema.returns > 1 else written[0]


def _before_write(storage: ShardStorage) -> None:
    storage.check()
    if storage.owner is not None:
        storage.owner.before_write(storage)
    storage.version += 1


def _read(storages: list[ShardStorage]) -> dict[ShardStorage, Tensor]:
    for storage in storages:
        storage.check()
    values = {it: it.here() for it in storages if it.owner is None}
    shared = [it for it in storages if it.owner is not None]
    if shared and shared[0].owner is not None:
        values.update(zip(shared, shared[0].owner.read(shared), strict=True))
    return values


def _run(op: Any, args: Any, kwargs: dict[str, Any], values: dict[ShardStorage, Any]) -> Any:
    return op(*_plain(args, values), **{key: _plain(it, values) for key, it in kwargs.items()})


def _plain(it: Any, values: dict[ShardStorage, Any]) -> Any:
    if isinstance(it, ShardedTensor):
        return it.shard_view.apply(values[it.shard_view.storage])
    return [_plain(item, values) for item in it] if type(it) in (list, tuple) else it


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _leaves(item)
    else:
        yield value


def sharded_in(value: Any) -> list[ShardStorage]:
    """The storages of the sharded tensors in lists, tuples and dicts."""
    found = (it.shard_view.storage for it in _leaves(value) if isinstance(it, ShardedTensor))
    return list(dict.fromkeys(found))


def _same(one: Tensor, other: Tensor) -> bool:
    if not (isinstance(one, ShardedTensor) and isinstance(other, ShardedTensor)):
        return False
    ours, theirs = one.shard_view, other.shard_view
    return ours.storage is theirs.storage and ours.take is None is theirs.take


# Each of these returns its operator's result in a tuple, or None to leave it to the general case.


def _copy(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any] | None:
    return (args[0],) if _same(args[0], args[1]) else None


def _convert(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any] | None:
    """Autocast's copy of a weight is made anew at each use, as the graph would keep it whole.

    So is a copy of what is still in a checkpoint's file.
    """
    source: ShardedTensor = args[0]
    storage, dtype = source.shard_view.storage, kwargs.get("dtype")
    is_cast = storage.owner and storage.owner.computing and dtype in _HALF and dtype != source.dtype
    in_a_file = None if storage.owner or storage.save or storage.local is not None else storage.load
    if not (is_cast or (in_a_file and storage.number == IN_CHECKPOINT)):
        return None
    view, version = source.shard_view, storage.version

    def load() -> Tensor:
        if in_a_file is not None:
            return op(view.apply(in_a_file()), **kwargs)
        if storage.version != version:
            raise TrainingError(
                f"A copy of {storage.name} in {dtype} is used after {storage.name} has changed, "
                "but with shard: full such a copy is not kept. End autocast before opt.step(), "
                "or call .clone() on the copy."
            )
        return op(view.apply(_read([storage])[storage]), **kwargs)

    meta = op(view.meta, **kwargs | {"device": torch.device("meta"), "pin_memory": None})
    device = kwargs.get("device") or source.device
    number = IN_CHECKPOINT if in_a_file else -1
    return (ShardedTensor.of(ShardStorage(storage.name, meta, device, load=load, number=number)),)


IN_CHECKPOINT = -2  # the number of a storage that has not been read from there yet


def _norms(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any] | None:
    """Each whole tensor's, so that torch's own formula for clipping gives torch's own bits."""
    return (per_tensor(lambda it: op(it, *args[1:], **kwargs), args[0], "norms", True),)


def _reduce(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any] | None:
    if sharded_in((args[1:], kwargs)) or Schema.of(op).written or Schema.of(op).returns != 1:
        return None
    if any(isinstance(it, Tensor) for it in args[1:]):
        return None

    def compute(tensors: list[Tensor]) -> list[Tensor]:
        return [op(it, *args[1:], **kwargs) for it in tensors]

    return (per_tensor(compute, [args[0]], Schema.of(op).name, by_script=True)[0],)


def _unscale(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any] | None:
    """A `GradScaler`'s. An overflow on one holder is one for all."""
    gradients, found_inf, inverse_scale = args
    storages = sharded_in(gradients)
    if (owner := storages[0].owner) is None or not all(it.owner for it in storages):
        return None
    for storage in storages:
        _before_write(storage)
    if own := [values for it in gradients if (values := held(it)) is not None]:
        op(own, found_inf, inverse_scale)
    found_inf.copy_(owner.largest(found_inf, "the search for overflows"))
    return (None,)


_SPECIAL: dict[str, Callable[[Any, Any, dict[str, Any]], tuple[Any] | None]] = {
    "copy_": _copy,
    "_to_copy": _convert,
    "_foreach_norm": _norms,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    **dict.fromkeys(("linalg_vector_norm", "norm", "sum", "mean", "amax", "amin"), _reduce),
}
