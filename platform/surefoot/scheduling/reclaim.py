"""Making room for one job at the cost of others: by shrinking them, or else by stopping them."""

import heapq
from collections.abc import Callable, Iterable, Sequence

from surefoot.scheduling import reasons
from surefoot.scheduling.plan import Claim, Plan

MayGive = Callable[[Claim], bool]


def has_spare(donor: Claim) -> bool:
    return donor.spare > 0


def shrink_for(
    plan: Plan, claim: Claim, workers: int, donors: Iterable[Claim], may_give: MayGive = has_spare
) -> int:
    """Give `claim` up to `workers` by shrinking others toward their `min`. Returns how many."""
    goal = claim.size + workers
    tried = {node for node in claim.nodes if plan.may_use(claim, node)}
    _fill(plan, claim, sorted(tried), goal, may_give)
    if claim.size < goal:
        queue = [(_donor_rank(plan, d), at, d) for at, d in enumerate(donors) if may_give(d)]
        heapq.heapify(queue)
        while queue and claim.size < goal:
            _, at, donor = heapq.heappop(queue)
            nodes = [n for n in donor.nodes if n not in tried and plan.may_use(claim, n)]
            if nodes and may_give(donor):
                node = min(nodes, key=lambda node: (donor.nodes[node], node))
                tried.add(node)
                _fill(plan, claim, [node], goal, may_give)
                heapq.heappush(queue, (_donor_rank(plan, donor), at, donor))
    return workers - (goal - claim.size)


def may_stop(plan: Plan, claim: Claim, running: Sequence[Claim]) -> list[Claim]:
    """The jobs that may be stopped for `claim`, in the order in which they would be.

    Those are jobs of lower priority, and equals that were backfilled while it waited. So
    backfilling needs no estimate of run times, and leaves no room idle. Each victim ranks
    strictly below `claim` in (priority, age), so two jobs can never stop each other in turn.
    """
    job = claim.job
    victims = [v for v in running if v.job.priority < job.priority and v.admitted]
    if job.status == "queued":
        passed = [
            v
            for v in running
            if v.job.since > job.since
            and v.job.queued_at > job.queued_at
            and v.job.priority == job.priority
            and v.admitted
        ]
        # A job that went ahead because its owner had less of the cluster had the right to.
        shares = dict(plan.guaranteed)
        own = sum(v.job.min * v.cost for v in passed if v.job.owner == job.owner)
        share = plan.guaranteed[job.owner] - own
        for victim in passed:
            shares[victim.job.owner] -= victim.job.min * victim.cost
            if shares[victim.job.owner] >= share:
                victims.append(victim)
    return victims


def preempt_for(plan: Plan, claim: Claim, victims: Sequence[Claim]) -> int:
    """Bring `claim` up to its `min` by stopping as few as it takes, or change nothing.

    Returns the size that it reached, or would have with all of them stopped.
    """
    start, goal = plan.mark(), claim.job.min
    need = goal - claim.size
    plan.place(claim, need)
    shrink_for(plan, claim, goal - claim.size, plan.claims)
    stopped: dict[Claim, dict[int, int]] = {}
    shrunk = plan.journal[start:]
    for victim in victims:
        usable = [node for node in victim.nodes if plan.may_use(claim, node)]
        if usable and claim.size < goal:
            stopped[victim] = plan.release(victim)
            mark = plan.mark()
            _fill(plan, claim, usable, goal, has_spare)
            shrunk += plan.journal[mark:]
    if (reached := claim.size) < goal:
        plan.undo(start)
        return reached

    # The last victim may have freed more than was missing: give back what is not needed.
    for mover, node, workers in plan.journal[start:]:
        if mover is claim:
            plan.move(claim, node, -workers)
    slack = plan.free.total(claim.shape, claim.closed) - need
    for victim, nodes in reversed(stopped.items()):
        slack = _give_back(plan, claim, victim, nodes, slack)
        if not victim.size:
            plan.requeue(victim, reasons.preempted(victim.job, claim.job))
    for donor, node, workers in reversed(shrunk):
        if workers < 0 and donor.admitted:
            slack = _give_back(plan, claim, donor, {node: -workers}, slack)
    plan.place(claim, need)
    return claim.size


def _give_back(plan: Plan, claim: Claim, to: Claim, nodes: dict[int, int], slack: int) -> int:
    """Return the workers if that costs `claim` no more room than `slack`. Returns what is left."""

    def room() -> int:
        return sum(plan.free.room_on(claim.shape, n) for n in nodes if plan.may_use(claim, n))

    mark, before = plan.mark(), room()
    for node, workers in nodes.items():
        plan.move(to, node, workers)
    if (lost := before - room()) <= slack:
        return slack - lost
    plan.undo(mark)
    return slack


def _donor_rank(plan: Plan, claim: Claim) -> tuple[int, float, float, float]:
    """A sort key: the job with the lowest gives up a worker first."""
    job, (_, inefficiency) = claim.job, claim.curve.below(claim.size)
    share, own = plan.share[job.owner], claim.size * claim.cost
    return job.priority, -share * inefficiency, -own * inefficiency, -job.queued_at


def _fill(plan: Plan, claim: Claim, nodes: Iterable[int], goal: int, may_give: MayGive) -> None:
    for node in nodes:
        while claim.size < goal and _free_one_slot(plan, claim, node, may_give):
            plan.move(claim, node, 1)
            if claim.shape.per_node:
                break


def _free_one_slot(plan: Plan, claim: Claim, node: int, may_give: MayGive) -> bool:
    mark = plan.mark()
    while not plan.free.room_on(claim.shape, node):
        lacks_gpus = claim.shape.gpus > max(0, plan.free.gpus.item(node))
        donors = [
            donor
            for donor in plan.residents[node]
            if donor is not claim and may_give(donor) and (donor.shape.gpus or not lacks_gpus)
        ]
        if not donors:
            plan.undo(mark)
            return False
        plan.move(min(donors, key=lambda donor: _donor_rank(plan, donor)), node, -1)
    for donor, _, _ in plan.journal[mark:]:
        donor.yields_to = claim.job.name
    return True
