"""Draws an epoch's order from the script's sampler, and gives every worker the same one."""

from dataclasses import dataclass

from surefoot.checkpoints.codec import pack, unpack
from surefoot.training.comm.rounds import Call, RoundMessage
from surefoot.training.data.batching import Batching
from surefoot.training.data.samplers import Order
from surefoot.training.data.seeding import derive, reseed
from surefoot.training.nested import checksum
from surefoot.training.session import Session


@dataclass
class _Checksum:
    crc: int


def draw(
    session: Session, batching: Batching, epoch: int, steps: int | None, *key: object
) -> Order:
    """Every worker runs the sampler, so that what it changes in itself is the same on all."""
    assert batching.sampling is not None
    with session.progress.doing("data"):
        reseed(derive(session.config.seed, "sampler", epoch, *key))
        size, tick = batching.batch_size, session.group.tick
        return batching.sampling.draw(epoch, size, batching.drop_last, steps, tick)


def agree(session: Session, order: Order, line: str) -> Order:
    """A sampler with an unseeded generator of its own gives each worker another."""
    group, own, first = session.group, RoundMessage(_Checksum(checksum(order))), b""
    messages = session.run_round(Call("the drawing of an order of samples", line), lambda: own)
    if len({message.body.crc for message in messages}) == 1:
        return order

    def work() -> RoundMessage[None]:
        nonlocal first
        group.confirm_call()
        first = group.broadcast(None if group.rank else pack(order, "the sampler's indices"))
        return RoundMessage(None)

    session.run_round(Call("the sending of an order of samples", line), work)
    return unpack(first)
