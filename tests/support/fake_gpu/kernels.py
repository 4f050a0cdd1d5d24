"""The fake GPU's memory and kernels.

Its tensors are plain `torch.Tensor`s of torch's spare device type, whose storage is host memory.
Each operation runs the CPU's kernel on that memory, after refusing what CUDA would refuse.
"""

import sys
import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from functools import partial

import torch
from torch.utils._pytree import tree_map

aten = torch.ops.aten
CPU = torch.device("cpu")
_TO_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_TO_SPARSE_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCPU)

# By the file and line of the source that caused them.
waits = Counter()  # of the host for the device
bytes_to_host = Counter()
generator = torch.Generator()

# Their results' shapes depend on the values, so CUDA has to wait for those.
_WAITING = {"nonzero", "masked_select", "equal", "_local_scalar_dense", "_unique2", "_coalesce"}
# These take their indices from the host too.
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
# These only describe memory, and the CPU's code serves any device.
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
_SPARSE_VIEWS = {
    *("_indices", "_values", "indices", "values", "_nnz", "sparse_dim", "dense_dim"),
    *("is_coalesced", "_coalesced_", "_sparse_coo_tensor_with_dims"),
    "_sparse_coo_tensor_with_dims_and_tensors",
}
_storages, _counting = weakref.WeakSet(), threading.RLock()
_libraries = []  # a registration lasts as long as its library


def device():
    return torch.device("fake", 0)


def _is_fake(value):
    return isinstance(value, torch.Tensor) and value.device.type == "fake"


def _culprit():
    frame = sys._getframe()
    while frame and any(part in frame.f_code.co_filename for part in ("/torch/", "/fake_gpu/")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}" if frame else "torch"


def storage_over(memory):
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), device(), memory.nbytes()
    )
    storage.memory = memory  # torch keeps this object for as long as any tensor uses it
    with _counting:
        _storages.add(storage)
    return storage


def allocated():
    """Bytes."""
    with _counting:
        return sum({it.memory.data_ptr(): it.memory.nbytes() for it in _storages}.values())


def _point(tensor, storage, like):
    place = like.storage_offset(), like.shape, like.stride()
    with torch._C._AutoDispatchBelowADInplaceOrView():
        aten.set_.source_Storage_storage_offset.redispatch(_TO_CPU, tensor, storage, *place)
    return tensor


def as_fake(host):
    """The same memory, on the device."""
    if host.is_sparse:
        parts = as_fake(host._indices()), as_fake(host._values())
        coalesced = host.is_coalesced()
        return torch.sparse_coo_tensor(
            *parts, host.shape, is_coalesced=coalesced, check_invariants=False
        )
    empty = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _point(empty, storage_over(host.untyped_storage()), host)


def as_host(fake):
    """The same memory, on the host."""
    if fake.is_sparse:
        parts = as_host(fake._indices()), as_host(fake._values())
        coalesced = fake.is_coalesced()
        return torch.sparse_coo_tensor(
            *parts, fake.shape, is_coalesced=coalesced, check_invariants=False, device=CPU
        )
    host = torch.empty(0, dtype=fake.dtype, device=CPU)
    host.set_(fake.untyped_storage().memory, fake.storage_offset(), fake.shape, fake.stride())
    torch._C._set_conj(host, fake.is_conj())
    torch._C._set_neg(host, fake.is_neg())
    return host


@contextmanager
def _own_generator():
    hosts = torch.default_generator.get_state()
    torch.default_generator.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(hosts)


def _run(op, *args, **kwargs):
    name, aliases = op._opname, {}

    def lower(value):
        if _is_fake(value):
            host = as_host(value)
            aliases[id(host)] = host, value
            return host
        if isinstance(value, torch.Tensor) and value.dim() and name not in _INDEXING:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} found fake:0 and cpu!"
            )
        return CPU if isinstance(value, torch.device) else value

    def lift(value):
        if not isinstance(value, torch.Tensor):
            return value
        return aliases[id(value)][1] if id(value) in aliases else as_fake(value)

    if op._schema.is_mutable and any(
        isinstance(value, torch.Tensor) and not _is_fake(value)
        for value, declared in zip(args, op._schema.arguments, strict=False)
        if declared.is_write
    ):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {name} wrote to cpu"
        )
    masks = name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1])
    if name in _WAITING or masks:
        waits[_culprit()] += 1
    args, kwargs = tree_map(lower, (args, kwargs))
    if torch.Tag.nondeterministic_seeded in op.tags:
        with _own_generator():
            result = op(*args, **kwargs)
    else:
        result = op(*args, **kwargs)
    if op._schema.is_mutable:
        for host, fake in aliases.values():
            _follow(fake, host)
    return tree_map(lift, result)


def _follow(fake, host):
    """An operation may have resized its output."""
    if host.is_sparse:
        if host._values().data_ptr() != fake._values().data_ptr() or host.shape != fake.shape:
            fake.data = as_fake(host)
        fake._coalesced_(host.is_coalesced())
    elif host.untyped_storage().data_ptr() != fake.untyped_storage().data_ptr():
        _point(fake, storage_over(host.untyped_storage()), host)
    elif (host.shape, host.stride()) != (fake.shape, fake.stride()):
        _point(fake, fake.untyped_storage(), host)


def _copy(source, target, non_blocking=False):
    if not _is_fake(target):
        waits[_culprit()] += 1
        bytes_to_host[_culprit()] += source.nbytes
    elif not _is_fake(source) and not (non_blocking and is_pinned(source)):
        waits[_culprit()] += 1  # CUDA copies from pageable memory only once it has caught up
    lowered = (as_host(t) if _is_fake(t) else t for t in (target, source))
    torch.Tensor.copy_(*lowered)
    return target


def _copy_sparse(target, source, non_blocking=False):
    parts = (part.to(target.device, copy=True) for part in (source._indices(), source._values()))
    target.data = torch.sparse_coo_tensor(
        *parts,
        source.shape,
        dtype=target.dtype,
        is_coalesced=source.is_coalesced(),
        check_invariants=False,
    )
    return target


def _set(tensor, storage, *place):
    host = torch.empty(0, dtype=tensor.dtype, device=CPU).set_(storage.memory, *place)
    return _point(tensor, storage_over(storage.memory) if not host.numel() else storage, host)


def pin(tensor, device=None):
    pinned = tensor.clone()
    pinned.untyped_storage().pinned = True
    return pinned


def is_pinned(tensor):
    return not tensor.is_sparse and hasattr(tensor.untyped_storage(), "pinned")


def _lstm_cell(from_input, from_hidden, cell, *biases):
    gates = sum((bias for bias in biases if bias is not None), from_input + from_hidden)
    enter, forget, new, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    reset, keep, _ = (from_input + from_hidden).sigmoid().chunk(3, 1)
    new = (from_input.chunk(3, 1)[2] + reset * from_hidden.chunk(3, 1)[2]).tanh()
    return new + keep * (hidden - new), keep


def _autocast(op, dtype, *args, **kwargs):
    dtype = dtype or torch.get_autocast_dtype("fake")

    def cast(it):
        eligible = _is_fake(it) and it.is_floating_point() and it.dtype != torch.float64
        return it.to(dtype) if eligible else it

    with torch.autocast("fake", enabled=False):
        return op(*map(cast, args), **kwargs)


def register():
    every, named = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([every, named])
    every.fallback(_run, "PrivateUse1")
    every.fallback(_run, "SparsePrivateUse1")
    named.impl("_copy_from", _copy, "PrivateUse1")
    for op in (aten.set_.source_Storage, aten.set_.source_Storage_storage_offset):
        named.impl(op, _set, "PrivateUse1")
    # torch would send these to kernels that only a real device has.
    for op in (aten.convolution.default, aten.convolution_backward.default, aten.mse_loss.default):
        named.impl(op, partial(_run, op), "PrivateUse1")
    every.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for op in (aten.linear.default, aten.conv2d.default):
        named.impl(op, partial(_autocast, op, None), "AutocastPrivateUse1")
    for op in (aten.mse_loss.default, aten.cross_entropy_loss.default, aten.layer_norm.default):
        named.impl(op, partial(_autocast, op, torch.float32), "AutocastPrivateUse1")
    named.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    named.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
    for name in _VIEWS:
        named.impl(name, partial(getattr(aten, name).default.redispatch, _TO_CPU), "PrivateUse1")
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("SparseCPU"):
        if not qualified.startswith("aten::"):
            continue
        name, _, overload = qualified.removeprefix("aten::").partition(".")
        op = getattr(getattr(aten, name), overload or "default")
        kernel = (
            partial(op.redispatch, _TO_SPARSE_CPU) if name in _SPARSE_VIEWS else partial(_run, op)
        )
        named.impl(op, _copy_sparse if name == "copy_" else kernel, "SparsePrivateUse1")
