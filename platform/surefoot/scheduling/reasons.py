"""The scheduler's decisions in words."""

from collections.abc import Sequence

from surefoot.scheduling.model import ACCELERATOR_LABEL, Job, Node, Shape


def count(number: float, noun: str) -> str:
    return f"{number:g} {noun}" if number == 1 else f"{number:g} {noun}s"


def workers_of(number: int, shape: Shape) -> str:
    """Such as "4 workers of 1 A100 GPU and 2 CPUs on nodes with market=spot"."""
    labels, each = dict(shape.labels), shape.workers
    text = count(shape.cpus / each, "CPU")
    if shape.gpus:
        kind = labels.pop(ACCELERATOR_LABEL, "")
        text = f"{count(shape.gpus / each, f'{kind} GPU'.strip())} and {text}"
    if labels:
        text += " on nodes with " + ", ".join(f"{key}={value}" for key, value in labels.items())
    together = f", {each} to a node" if shape.per_node else ""
    return f"{count(number * each, 'worker')} of {text}{together}"


def held_by_others(nodes: Sequence[Node]) -> str:
    cpus = round(sum(node.foreign.cpus for node in nodes), 2)
    gpus = round(sum(node.foreign.gpus for node in nodes), 2)
    held = [count(number, noun) for number, noun in ((gpus, "GPU"), (cpus, "CPU")) if number]
    return f" Other users of the Ray cluster hold {' and '.join(held)}." if held else ""


def never_fits(job: Job, ceiling: int) -> str:
    most = (
        f"holds at most {ceiling * job.shape.workers}"
        if ceiling
        else f"has no node that fits {job.shape.per_node or 'one'}"
    )
    return (
        f"Can never start on this cluster: it needs {workers_of(job.min, job.shape)}, and the "
        f"cluster {most}. Ask for less, or add nodes."
    )


def nodes_were_lost(job: Job, ceiling: int) -> str:
    return (
        f"Waiting for nodes to come back: it needs {workers_of(job.min, job.shape)}, and without "
        f"those that were lost a moment ago the cluster holds {ceiling * job.shape.workers}."
    )


def no_room(job: Job, room: int, ahead: int, others: str) -> str:
    queue = f" {count(ahead, 'job')} {'is' if ahead == 1 else 'are'} ahead of it." if ahead else ""
    return (
        f"Waiting for room: it needs {workers_of(job.min, job.shape)}, and there is room for "
        f"{room * job.shape.workers}.{queue}{others}"
    )


def waiting_for_nodes(job: Job, here: int, demand: int, *, overdue: bool) -> str:
    here, demand = here * job.shape.workers, demand * job.shape.workers
    late = " They are overdue: look at the autoscaler's log and the quota." if overdue else ""
    return (
        f"Waiting for nodes: it needs {workers_of(job.min, job.shape)}; there is room for {here}, "
        f"and the autoscaler has been asked for {demand} more.{late}"
    )


def waiting_for_leavers(job: Job, ready: int) -> str:
    return (
        f"Waiting for other workers to leave: it needs {workers_of(job.min, job.shape)}, and "
        f"{ready * job.shape.workers} can start so far."
    )


def preempted(victim: Job, job: Job) -> str:
    if job.priority > victim.priority:
        return (
            f"Preempted by {job.name}, whose priority is {job.priority} to its {victim.priority}."
        )
    return f"Preempted by {job.name}, which was ahead of it in the queue and now fits."


def lost_its_room(job: Job) -> str:
    return f"The cluster no longer has room for the {workers_of(job.min, job.shape)} it needs."


def has_all(job: Job, size: int) -> str:
    if job.useful is None or (job.useful >= job.max and size == job.max):
        return f"It has the {count(size * job.shape.workers, 'worker')} it asked for."
    batches = f"A step has {job.useful} micro-batch{'' if job.useful == 1 else 'es'}"
    if size > job.useful:
        return f"{batches}, so only {job.useful} of the {size} workers of its min can be busy."
    if -(-job.useful // size) > -(-job.useful // job.max):
        return f"By its measured times, more than {count(size, 'worker')} would not be faster."
    if size < job.useful:
        return f"{batches}, so the {job.max} workers it asked for would be no faster than {size}."
    return f"{batches}, which caps it at {size} of the {job.max} workers it asked for."


def has_some(job: Job, size: int, want: int, why: str) -> str:
    size, want, least = (number * job.shape.workers for number in (size, want, job.min))
    if size < least:
        return f"It has room for {size} of the {count(least, 'worker')} of its min: {why}."
    return f"It has room for {size} of up to {want} workers: {why}."
