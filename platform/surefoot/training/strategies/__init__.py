"""How workers keep one model between them: the `Strategy` seam, and one module for each."""

from surefoot.training.config import Config
from surefoot.training.strategies.allreduce import AllReduce
from surefoot.training.strategies.asynchronous import Asynchronous
from surefoot.training.strategies.base import Strategy
from surefoot.training.strategies.periodic import Periodic
from surefoot.training.strategies.sharded import Sharded


def strategy_for(config: Config) -> type[Strategy]:
    if config.shard is not None:
        return Sharded
    if config.sync.asynchronous:
        return Asynchronous
    return Periodic if config.sync.periodic else AllReduce
