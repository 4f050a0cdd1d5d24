"""A worker's entry point."""

from typing import NoReturn

from surefoot.protocol import centre
from surefoot.protocol.reports import Launch
from surefoot.workers.code import Code
from surefoot.workers.worker import Host, Worker


def run_worker(launch: Launch, name: str, host: Host) -> NoReturn:
    Worker(launch, name, host).run(serve)


def serve(worker: Worker) -> None:
    """Imports late: the supervisor hears of a worker while torch loads, and a rank needs none."""
    if worker.channel.worker.startswith(centre.PREFIX):
        from surefoot.workers.centre.server import Server

        Server(worker).run()
    code = Code.fetch(worker.launch)
    if worker.launch.spec.kind == "torchrun":
        from surefoot.workers.torchrun.main import serve_rank

        serve_rank(worker, code)
    else:
        code.unpack(worker.folder / "code")
        worker.enter(code, worker.folder / "code")
        from surefoot.workers.elastic.main import train

        train(worker)
