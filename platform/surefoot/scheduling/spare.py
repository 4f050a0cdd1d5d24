"""Handing the room that no job's `min` needs to elastic jobs."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from itertools import groupby

import numpy as np

from surefoot.scheduling.model import Shape
from surefoot.scheduling.plan import Claim, Plan
from surefoot.scheduling.pool import Pool
from surefoot.scheduling.reclaim import shrink_for


def grow(plan: Plan) -> None:
    """Share out free room."""
    growing = [claim for claim in plan.claims if _may_grow(plan, claim)]
    sizes = _fair_sizes(plan, plan.free, {claim: claim.size for claim in growing})
    if not _place_anew(plan, sizes):
        _place(plan, sizes)
    # Packed, the workers may leave gaps other than those they were counted with.
    while _place(plan, _fair_sizes(plan, plan.free, {claim: claim.size for claim in growing})):
        pass


def even_out(plan: Plan) -> None:
    """Move spare workers from jobs that have more than their fair share to those with less."""
    takers = [claim for claim in plan.claims if _may_grow(plan, claim) and _has_use(claim)]
    settled = plan.now - plan.policy.settle
    donors = [claim for claim in plan.claims if claim.spare > 0 and claim.job.grown_at <= settled]
    if not takers or not donors:
        return
    pool = plan.free.copy()
    floors = {claim: claim.size for claim in takers}
    for donor in donors:
        floors[donor], spare = donor.size - donor.spare, donor.spare
        for node, workers in sorted(donor.nodes.items(), key=lambda item: item[::-1]):
            pool.take(donor.shape, node, -min(workers, spare))
            spare -= min(workers, spare)
    fair = _fair_sizes(plan, pool, floors)
    over = {donor: fair[donor] for donor in donors if donor.size > fair[donor]}
    takers.sort(key=lambda c: (-c.job.priority, plan.share[c.job.owner], c.size * c.cost))
    for taker in takers:
        if over and taker.size < fair[taker]:
            shrink_for(plan, taker, fair[taker] - taker.size, over, _evens_out(plan, taker, over))


def ask_for_more(plan: Plan) -> None:
    """Turn what running jobs still want into demand, as far as new nodes could meet it."""
    wanting = {
        claim: claim.size + claim.demand
        for claim in plan.claims
        if claim.admitted and claim.job.status == "started" and _has_use(claim)
    }
    for claim, size in _fair_sizes(plan, plan.future, wanting).items():
        # A job that is letting its last change settle needs no new node for room that is here.
        idle = 0 if _may_grow(plan, claim) or size == wanting[claim] else _room(plan, claim)
        claim.demand += max(0, min(size, claim.want - idle) - wanting[claim])


def is_settling(plan: Plan, claim: Claim) -> bool:
    return claim.size < claim.kept or plan.now - claim.job.shrunk_at < plan.policy.settle


def _room(plan: Plan, claim: Claim) -> int:
    return plan.free.total(claim.shape, claim.barred)


def _may_grow(plan: Plan, claim: Claim) -> bool:
    return claim.admitted and claim.size < claim.want and not is_settling(plan, claim)


def _has_use(claim: Claim) -> bool:
    """Until a job has shown what it can use, it gets free room but nothing that has a price."""
    return claim.job.useful is not None or any(claim.job.training.values())


def _evens_out(plan: Plan, taker: Claim, over: Mapping[Claim, int]) -> Callable[[Claim], bool]:
    """A move never leaves the taker ahead of the donor, so it is never made in reverse."""

    def may_give(donor: Claim) -> bool:
        if donor not in over or donor.size <= over[donor] or donor.spare <= 0:
            return False
        if donor.job.priority != taker.job.priority:
            return donor.job.priority < taker.job.priority
        if donor.job.owner == taker.job.owner:
            gap = donor.size * donor.cost - taker.size * taker.cost
        else:
            gap = plan.share[donor.job.owner] - plan.share[taker.job.owner]
        return gap >= donor.cost + taker.cost

    return may_give


def _place(plan: Plan, sizes: Mapping[Claim, int]) -> int:
    """Jobs that have nodes go first, to stay on them; then the largest, while the gaps are."""
    growing = [claim for claim, size in sizes.items() if size > claim.size]
    growing.sort(key=lambda c: (not c.size, -c.shape.gpus, -(sizes[c] - c.size) * c.cost))
    return sum(plan.place(claim, sizes[claim] - claim.size) for claim in growing)


def _place_anew(plan: Plan, sizes: Mapping[Claim, int]) -> bool:
    """Place again, whole, the jobs that are about to start. Changes nothing if that fails."""

    def can_start(claim: Claim) -> bool:
        waits = (
            plan.ready.cpu_units.item(n) < 0 or plan.ready.gpus.item(n) < 0 for n in claim.nodes
        )
        return claim.size >= claim.job.min and not any(waits)

    new = [c for c in sizes if c.job.status == "queued" and sizes[c] > c.size and can_start(c)]
    mark = plan.mark()
    for claim in new:
        plan.release(claim)
    _place(plan, sizes)
    if all(map(can_start, new)):
        return True
    plan.undo(mark)
    return False


def _fair_sizes(plan: Plan, pool: Pool, floors: Mapping[Claim, int]) -> dict[Claim, int]:
    """Deal the pool out one worker at a time: by priority, to the owner and job that have least.

    Ties go to the job that has the worker already. Neither the plan nor the pool is changed.
    """
    sizes = dict(floors)
    take = _first_fit(pool, heed_bars=pool is not plan.future)
    share = Counter(plan.share)
    for claim, size in sizes.items():
        share[claim.job.owner] += (size - claim.size) * claim.cost
    wanting = [claim for claim in sizes if sizes[claim] < claim.want]
    wanting.sort(key=lambda c: (-c.job.priority, c.job.queued_at, c.job.id))

    def turn(at: int) -> tuple[int, bool, int]:
        claim = wanting[at]
        return sizes[claim] * claim.cost, sizes[claim] >= claim.size, at

    for _, equals in groupby(range(len(wanting)), key=lambda at: wanting[at].job.priority):
        jobs: defaultdict[str, list[tuple[int, bool, int]]] = defaultdict(list)
        for at in equals:
            heapq.heappush(jobs[wanting[at].job.owner], turn(at))
        owners = sorted((share[owner], *turns[0][1:], owner) for owner, turns in jobs.items())
        while owners:
            *_, owner = heapq.heappop(owners)
            *_, at = heapq.heappop(jobs[owner])
            claim = wanting[at]
            if take(claim):
                sizes[claim] += 1
                share[owner] += claim.cost
                if sizes[claim] < claim.want:
                    heapq.heappush(jobs[owner], turn(at))
            if jobs[owner]:
                heapq.heappush(owners, (share[owner], *jobs[owner][0][1:], owner))
    return sizes


def _first_fit(pool: Pool, *, heed_bars: bool) -> Callable[[Claim], bool]:
    """A way to take one worker's room from a copy of the pool, in constant time on average."""
    cpu_units, gpus = pool.cpu_units.tolist(), pool.gpus.tolist()
    open_nodes: dict[tuple[Shape, frozenset[int]], list[int]] = {}

    def take(claim: Claim) -> bool:
        shape, key = claim.shape, (claim.shape, claim.barred if heed_bars else frozenset())
        if key not in open_nodes:
            open_nodes[key] = np.flatnonzero(pool.room(*key))[::-1].tolist()
        nodes = open_nodes[key]
        while nodes:
            node = nodes[-1]
            if cpu_units[node] >= shape.cpu_units and (not shape.gpus or gpus[node] >= shape.gpus):
                cpu_units[node] -= shape.cpu_units
                gpus[node] -= shape.gpus
                return True
            nodes.pop()
        return False

    return take
