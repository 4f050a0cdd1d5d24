"""Surefoot's backend for `ray.util.collective`.

Ray's own Gloo group cannot be made again at another size, and neither it nor the NCCL one can be
aborted. Ray holds one lock while it makes or destroys any group, so both return at once here, and
connecting happens afterwards, through the group's handle.
"""

from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.util import collective
from ray.util.collective import types
from ray.util.collective.collective_group.base_collective_group import BaseGroup
from torch import Tensor

from surefoot.training.comm.transport import Transport
from surefoot.training.devices import CPU

BACKEND = "SUREFOOT"

_OPERATIONS = {
    types.ReduceOp.SUM: dist.ReduceOp.SUM,
    types.ReduceOp.PRODUCT: dist.ReduceOp.PRODUCT,
    types.ReduceOp.MIN: dist.ReduceOp.MIN,
    types.ReduceOp.MAX: dist.ReduceOp.MAX,
}


def _with_operation(options: Any, asked: Any) -> Any:
    options.reduceOp = _OPERATIONS[asked.reduceOp] if asked else dist.ReduceOp.SUM
    return options


class SurefootGroup(Transport, BaseGroup):
    """Training uses `Transport`'s asynchronous calls. Those below are Ray's blocking interface."""

    def __init__(self, world_size: int, rank: int, group_name: str) -> None:
        Transport.__init__(self, rank, world_size)
        BaseGroup.__init__(self, world_size, rank, group_name)
        self.node = ray.get_runtime_context().get_node_id()

    @classmethod
    def backend(cls) -> str:
        return BACKEND

    @classmethod
    def check_backend_availability(cls) -> bool:
        return dist.is_available() and dist.is_gloo_available()

    def destroy_group(self) -> None:
        self.abort()

    def _take_down(self) -> None:
        super()._take_down()
        if collective.is_group_initialized(self.group_name):
            collective.destroy_collective_group(self.group_name)

    def allreduce(self, tensor: list[Tensor], allreduce_options: Any = None) -> None:
        options = _with_operation(dist.AllreduceOptions(), allreduce_options)
        self.wait(self.start(tensor[0], lambda group: group.allreduce(tensor, options)))

    def barrier(self, barrier_options: Any = None) -> None:
        self.wait(self.all_reduce(torch.zeros(1, device=CPU)))

    def reduce(self, tensor: list[Tensor], reduce_options: Any = None) -> None:
        options = _with_operation(dist.ReduceOptions(), reduce_options)
        options.rootRank = reduce_options.root_rank if reduce_options else 0
        self.wait(self.start(tensor[0], lambda group: group.reduce(tensor, options)))

    def allgather(
        self, tensor_list: list[list[Tensor]], tensor: list[Tensor], allgather_options: Any = None
    ) -> None:
        self.wait(self.start(tensor[0], lambda group: group.allgather(tensor_list, tensor)))

    def broadcast(self, tensor: list[Tensor], broadcast_options: Any = None) -> None:
        source = broadcast_options.root_rank if broadcast_options else 0
        self.wait(self.send_to_all(tensor[0], source))

    def reducescatter(
        self,
        tensor: list[Tensor],
        tensor_list: list[list[Tensor]],
        reducescatter_options: Any = None,
    ) -> None:
        options = _with_operation(dist.ReduceScatterOptions(), reducescatter_options)
        self.wait(self.start(tensor[0], lambda g: g.reduce_scatter(tensor, tensor_list, options)))

    def send(self, tensor: list[Tensor], send_options: Any) -> None:
        self.wait(self.send_to(tensor[0], send_options.dst_rank))

    def recv(self, tensor: list[Tensor], recv_options: Any) -> None:
        self.wait(self.receive_from(tensor[0], recv_options.src_rank))


collective.register_collective_backend(BACKEND, SurefootGroup)


def new_transport(name: str, rank: int, size: int) -> Transport:
    collective.init_collective_group(size, rank, BACKEND, name)  # type: ignore[arg-type]
    return collective.get_group_handle(name)
