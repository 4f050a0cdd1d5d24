"""How workers keep one model between them: the `Strategy` seam, and one module for each."""

from surefoot.training.config import Config
from surefoot.training.strategies.allreduce import AllReduce
from surefoot.training.strategies.base import Strategy
from surefoot.training.strategies.periodic import Periodic


def strategy_for(config: Config) -> type[Strategy]:
    return Periodic if config.sync.periodic else AllReduce
