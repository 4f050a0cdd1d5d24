"""A round's notes on their way. Their tensors that are on a GPU go apart, and stay on GPUs."""

import json

import torch
from torch import Tensor

from surefoot.checkpoints.codec import Decoder, Encoder, as_bytes, as_tensor
from surefoot.training.comm.group import RoundMessage
from surefoot.training.devices import CPU
from surefoot.workers.elastic.flatten import Kind, flat_size, flatten, unflatten


def encode(note: RoundMessage) -> tuple[bytes, list[Tensor]]:
    """The bytes for the host, and the tensors on the GPU."""
    encoder = Encoder()
    tree = encoder.encode(note.payload, "the carried state")
    kinds = [Kind.of(tensor) for tensor in encoder.tensors]
    on_host = [tensor for tensor in encoder.tensors if tensor.is_cpu]
    lines = [
        str(flat_size(kind for kind in kinds if kind.on_gpu)).encode(),
        json.dumps([note.facts, tree, kinds]).encode(),
        as_bytes(flatten(on_host, CPU)) if on_host else b"",
    ]
    return b"\n".join(lines), [tensor for tensor in encoder.tensors if not tensor.is_cpu]


def bytes_on_gpu(data: bytes) -> int:
    return int(data[: data.index(b"\n")])


def decode(
    data: bytes, gpu_part: Tensor | None, device: torch.device, own: RoundMessage | None
) -> RoundMessage:
    """`gpu_part` is the sender's tensors, flattened. A worker's `own` note keeps its payload."""
    _, header, body = data.split(b"\n", 2)
    facts, tree, listed = json.loads(header)
    if own is not None or tree is None:
        return RoundMessage(facts, own and own.payload)
    kinds = [Kind(*kind) for kind in listed]
    if gpu_part is None:  # its tensors there are all empty, if it has any
        gpu_part = flatten([], device)
    parts = {
        on_gpu: iter(unflatten(flat, (kind for kind in kinds if kind.on_gpu == on_gpu)))
        for on_gpu, flat in ((False, as_tensor(body)), (True, gpu_part))
    }
    return RoundMessage(
        facts, Decoder([next(parts[kind.on_gpu]) for kind in kinds], device).decode(tree)
    )
