"""A snapshot goes in, and each job's allocation comes out with its reason.

Nothing is remembered between calls. Room is planned as if leaving workers had gone, and handed
over only once they have, so the same decision is made again until it can be carried out.
"""

from surefoot.scheduling import fair_share, reasons
from surefoot.scheduling.admission import admit_all
from surefoot.scheduling.model import Allocation, ClusterSnapshot
from surefoot.scheduling.plan import Claim, Plan


def schedule(snapshot: ClusterSnapshot) -> dict[str, Allocation]:
    """By job id, with queued jobs in the order of the queue. Jobs that are stopping get none."""
    plan = Plan(snapshot)
    served = admit_all(plan)
    fair_share.grow(plan)
    fair_share.even_out(plan)
    fair_share.ask_for_more(plan)
    fair_share.trim(plan)
    in_turn = dict.fromkeys([*served, *plan.claims])
    return {c.job.id: _allocation(plan, c) for c in in_turn if c.job.status != "stopping"}


def _allocation(plan: Plan, claim: Claim) -> Allocation:
    job = claim.job
    if not claim.admitted:
        return Allocation(
            {},
            claim.reason,
            requeue=claim.requeue,
            promised=claim.promised,
            never_fits=claim.never_fits,
            demand=claim.demand,
            keep=frozenset(plan.nodes[node].id for node in claim.keep),
        )
    nodes = _hand_over(plan, claim)
    size = sum(nodes.values())
    if job.status == "queued" and size < job.min:
        keep = frozenset(nodes if plan.autoscaling else ())
        return Allocation({}, reasons.waiting_for_leavers(job, size), promised=True, keep=keep)
    # Until its first worker is there, a node that it was given looks idle to the autoscaler.
    keep = frozenset(n for n in nodes if plan.autoscaling and not job.held.get(n))
    keep |= {plan.nodes[node].id for node in claim.keep}
    if size == claim.want:
        capped = claim.want < job.max or (job.useful or job.max) < job.max
        return Allocation(nodes, reasons.has_all(job, size), satisfied=not capped, keep=keep)
    return Allocation(
        nodes,
        reasons.has_some(job, size, claim.want, _why_no_more(plan, claim, size)),
        yielded=claim.size < claim.kept,
        demand=claim.demand,
        keep=keep,
    )


def _hand_over(plan: Plan, claim: Claim) -> dict[str, int]:
    """The part of a job's planned workers that can start now and would shorten its step."""
    ready = {
        node: min(new, plan.ready_at_first.room_on(claim.shape, node))
        for node, workers in claim.nodes.items()
        if (new := workers - claim.present.get(node, 0)) > 0
    }
    staying = claim.size - claim.arriving
    useful = max(0, claim.curve.floor(staying + sum(ready.values())) - staying)
    nodes = {}
    for node, workers in sorted(claim.nodes.items()):
        if node in ready:
            given = min(ready[node], useful)
            plan.ready_at_first.take(claim.shape, node, given)
            useful -= given
            workers = claim.present.get(node, 0) + given
        if workers:
            nodes[plan.nodes[node].id] = workers
    return nodes


def _why_no_more(plan: Plan, claim: Claim, size: int) -> str:
    if (given := (claim.kept - claim.size) * claim.shape.workers) > 0:
        return f"it gives {reasons.count(given, 'worker')} to {claim.yields_to}"
    if size < claim.size:
        return "it waits for other workers to leave"
    if claim.demand:
        return f"it waits for nodes for {claim.demand * claim.shape.workers} more"
    if claim.barred:
        return f"it avoids {reasons.count(len(claim.barred), 'node')} where its workers failed"
    if fair_share.is_settling(plan, claim):
        return "it has just given workers to another job"
    if (next_size := claim.curve.above(size)[0]) > size + 1:
        return (
            f"it would take {next_size} to shorten its step, and the cluster cannot spare so many"
        )
    return "the cluster has no more to spare"
