"""A round's messages as they travel. Their tensors that are on a GPU go apart, and stay on GPUs."""

import json
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from surefoot.checkpoints.codec import Decoder, Encoder, as_bytes, as_tensor
from surefoot.training.comm.balance import Timing
from surefoot.training.comm.rounds import Body, RoundMessage
from surefoot.training.devices import CPU
from surefoot.workers.elastic.flatten import TensorSpec, flat_size, flatten, unflatten


class Requests(NamedTuple):
    """For the next step boundary. They ride on rounds, so that all members act on them at once."""

    park: bool = False
    checkpoint: bool = False
    sync_files: bool = False
    forget_metrics_before: int = -1  # a step: the supervisor has the leader's earlier ones
    best: int = -1  # a count of steps, after which `keep_best` wants a checkpoint
    writing: bool = False  # a checkpoint, or a slice of one

    def merged(self, other: "Requests") -> "Requests":
        return Requests._make(map(max, self, other))


@dataclass(frozen=True)
class Envelope(Generic[Body]):
    message: RoundMessage[Body]
    requests: Requests
    timing: Timing | None  # in a `backward`


def encode(envelope: Envelope[Body]) -> tuple[bytes, list[Tensor]]:
    """The bytes for the host, and the tensors on the GPU."""
    encoder, body = Encoder(), envelope.message.body
    tree = encoder.encode(envelope.message.tensors, "the carried state")
    specs = [TensorSpec.of(tensor) for tensor in encoder.tensors]
    on_host = [tensor for tensor in encoder.tensors if tensor.is_cpu]
    fields = None if body is None else vars(body)
    lines = [
        str(flat_size(spec for spec in specs if spec.on_gpu)).encode(),
        json.dumps([fields, envelope.requests, envelope.timing, tree, specs]).encode(),
        as_bytes(flatten(on_host, CPU)) if on_host else b"",
    ]
    return b"\n".join(lines), [tensor for tensor in encoder.tensors if not tensor.is_cpu]


def bytes_on_gpu(data: bytes) -> int:
    return int(data[: data.index(b"\n")])


def decode(
    data: bytes, gpu_part: Tensor | None, device: torch.device, body_type: type[Body], tensors: Any
) -> Envelope[Body]:
    """`gpu_part` is the sender's tensors on the GPU, flattened. The sender passes its `tensors`."""
    _, header, host_part = data.split(b"\n", 2)
    fields, requests, timing, tree, listed = json.loads(header)
    if tensors is None and tree is not None:
        specs = [TensorSpec(*spec) for spec in listed]
        if gpu_part is None:  # its tensors there are all empty, if it has any
            gpu_part = flatten([], device)
        parts = {
            on_gpu: iter(unflatten(flat, (spec for spec in specs if spec.on_gpu == on_gpu)))
            for on_gpu, flat in ((False, as_tensor(host_part)), (True, gpu_part))
        }
        tensors = Decoder([next(parts[spec.on_gpu]) for spec in specs], device).decode(tree)
    message = RoundMessage(body_type(**fields or {}), tensors)
    return Envelope(message, Requests(*requests), timing and Timing(*timing))
