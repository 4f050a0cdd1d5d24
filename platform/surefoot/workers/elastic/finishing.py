"""The end of the script. The job has succeeded once a leader's files are stored."""

import threading
from dataclasses import dataclass

from surefoot.protocol import messages as m
from surefoot.training.comm.rounds import Call, RoundMessage
from surefoot.workers.elastic.worker_session import WorkerSession
from surefoot.workers.open_files import flush_all
from surefoot.workers.supervisor_channel import SupervisorChannel

_END = "the end of the script"


@dataclass
class _Result:
    digest: str | None = None


def finish(session: WorkerSession, channel: SupervisorChannel, checkpoint_timeout: float) -> None:
    session.files.end_setup(by_loop=False)
    if (recorded := session.begin_call(_END, "")) is not None:
        session.journal.replay(recorded, _END, "its last line")  # raises: the job went on from here
    session.sync_files(Call(_END))
    session.checkpointer.save_final(session.loop_end_weights, checkpoint_timeout)

    def work() -> RoundMessage[_Result]:
        if session.group.rank:
            return RoundMessage(_Result())
        session.leader.take_over()
        while not session.files.publisher.finish(1.0):  # however long the storage is down
            session.group.tick()
        tracked = session.state.tracked.refreshed()
        if session.tracing:
            session.tracing.variables(at_end=True)
        channel.flush()
        return RoundMessage(_Result(tracked.digest() if tracked.objects else None))

    leaders, *_ = session.run_round(Call("the storing of the job's files"), work)
    step, planned = session.state.position.step, session.left_before
    channel.send(m.Finished(step, leaders.body.digest, planned if planned > step else None))


def complete_writes() -> None:
    """What Python does for a script as it exits: wait for its threads, and flush its files."""
    own = threading.current_thread(), threading.main_thread()
    for thread in threading.enumerate():
        pooled = thread.name.startswith(("ThreadPoolExecutor", "asyncio_", "Dummy"))
        if not (thread.daemon or pooled or thread in own):
            thread.join()
    flush_all()
