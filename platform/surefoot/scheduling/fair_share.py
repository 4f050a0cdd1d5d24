"""Gives the capacity that no job's `min` needs to the elastic jobs that it speeds up most.

The next workers go to the job with the lowest price: its share of the cluster times the
inefficiency of growing it (see `SpeedupCurve.above`). Among one owner's jobs that greedily
maximises the product of their speeds. Jobs that scale alike get equal shares.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import NamedTuple

import numpy as np

from surefoot.scheduling.plan import Claim, Plan
from surefoot.scheduling.pool import Pool, pack
from surefoot.scheduling.reclaim import shrink_for
from surefoot.scheduling.speedup_curve import HOLDER_MARGIN


def grow(plan: Plan) -> None:
    """Share out free room."""
    growing = [claim for claim in plan.claims if _may_grow(plan, claim)]
    sizes = _fair_sizes(plan, plan.free, {claim: claim.size for claim in growing})
    if not _repack_starting_jobs(plan, sizes):
        _place(plan, sizes)
    # Real placement may leave other gaps than the first-fit estimate did, so fill those too.
    while _place(plan, _fair_sizes(plan, plan.free, {claim: claim.size for claim in growing})):
        pass


def even_out(plan: Plan) -> None:
    """Move spare workers from jobs that have more than their fair share to those with less."""
    takers = [
        claim for claim in plan.claims if _may_grow(plan, claim) and _has_started_training(claim)
    ]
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
        while over and taker.size < fair[taker]:
            goal = fair[taker] if taker.curve.linear else taker.curve.above(taker.size)[0]
            mark, may_give = plan.mark(), _may_give_to(plan, taker, over)
            if not taker.curve.linear:
                plan.place(taker, goal - taker.size)
            shrink_for(plan, taker, goal - taker.size, over, may_give)
            if taker.size < goal:
                if not taker.curve.linear:  # it would not reach its next useful size
                    plan.undo(mark)
                break


def ask_for_more(plan: Plan) -> None:
    """Turn what running jobs still want into demand, as far as new nodes could meet it."""
    if not plan.autoscaling:
        return
    # No new node is needed for room that is here, but is too little for the next useful size, or
    # is left alone while a change settles.
    idle = {
        claim: min(_room(plan, claim), claim.want - claim.size - claim.demand)
        for claim in plan.claims
        if claim.admitted and claim.job.status == "started" and _has_started_training(claim)
        if claim.size + claim.demand < claim.want
    }
    wanting = {claim: claim.size + claim.demand + room for claim, room in idle.items()}
    for claim, size in _fair_sizes(plan, plan.future, wanting).items():
        if size > wanting[claim]:
            claim.demand += size - wanting[claim]
            room = plan.free.room(claim.shape, claim.closed)
            claim.keep = frozenset(node for node, _ in pack(room, idle[claim]))


def trim(plan: Plan) -> None:
    """Let go of workers that do not shorten a job's step, unless new nodes will join them."""
    for claim in plan.claims:
        if claim.admitted and not claim.demand:
            yielded = claim.size < claim.kept
            plan.shed(claim, claim.curve.floor(claim.size))
            if not yielded:
                claim.kept = min(claim.kept, claim.size)


def is_settling(plan: Plan, claim: Claim) -> bool:
    return claim.size < claim.kept or plan.now - claim.job.shrunk_at < plan.policy.settle


def _room(plan: Plan, claim: Claim) -> int:
    return plan.free.total(claim.shape, claim.closed)


def _may_grow(plan: Plan, claim: Claim) -> bool:
    return claim.admitted and claim.size < claim.want and not is_settling(plan, claim)


def _has_started_training(claim: Claim) -> bool:
    """Until a job has started training, it gets idle capacity only: no shrinks, no new nodes."""
    return claim.job.useful is not None or any(claim.job.training.values())


def _may_give_to(plan: Plan, taker: Claim, over: Mapping[Claim, int]) -> Callable[[Claim], bool]:
    """A move never leaves the taker ahead of the donor, so it is never made in reverse."""
    next_size, inefficiency = taker.curve.above(taker.size)
    asked = _price(taker, plan.share[taker.job.owner], taker.size, next_size, inefficiency)

    def may_give(donor: Claim) -> bool:
        if donor not in over or donor.size <= over[donor] or donor.spare <= 0:
            return False
        if donor.job.priority != taker.job.priority:
            return donor.job.priority < taker.job.priority
        same_owner = donor.job.owner == taker.job.owner
        if not (donor.curve.linear and taker.curve.linear):
            lower, inefficiency = donor.curve.below(donor.size)
            share = plan.share[donor.job.owner] - (donor.size - lower) * donor.cost
            held = _price(donor, share, lower, donor.size, inefficiency)
            return held.job > asked.job if same_owner else held.owner > asked.owner
        if same_owner:
            gap = donor.size * donor.cost - taker.size * taker.cost
        else:
            gap = plan.share[donor.job.owner] - plan.share[taker.job.owner]
        return gap >= donor.cost + taker.cost

    return may_give


class _Price(NamedTuple):
    """The lowest grows first. `job` ranks one owner's jobs, and `owner` ranks the owners."""

    job: float
    owner: float


def _price(claim: Claim, share: int, size: int, next_size: int, inefficiency: float) -> _Price:
    if claim.curve.fitted and next_size <= claim.size:
        inefficiency /= HOLDER_MARGIN
    halfway = (next_size - size - 1) / 2 * claim.cost
    return _Price((size * claim.cost + halfway) * inefficiency, (share + halfway) * inefficiency)


def _place(plan: Plan, sizes: Mapping[Claim, int]) -> int:
    """Place running jobs first, so that they keep their nodes; then new ones, largest first."""
    growing = [claim for claim, size in sizes.items() if size > claim.size]
    growing.sort(key=lambda c: (not c.size, -c.shape.gpus, -(sizes[c] - c.size) * c.cost))
    return sum(plan.place(claim, sizes[claim] - claim.size) for claim in growing)


def _repack_starting_jobs(plan: Plan, sizes: Mapping[Claim, int]) -> bool:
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
    """Grow jobs one useful size at a time: by priority, then by the lowest price.

    Ties go to the job that has the workers already. Neither the plan nor the pool is changed.
    """
    sizes = dict(floors)
    take = _first_fit(pool, None if pool is plan.future else floors)
    share = Counter(plan.share)
    for claim, size in sizes.items():
        share[claim.job.owner] += (size - claim.size) * claim.cost
    wanting = [claim for claim in sizes if sizes[claim] < claim.want]
    wanting.sort(key=lambda c: (-c.job.priority, c.job.queued_at, c.job.id))

    steps: dict[int, tuple[int, float]] = {}

    def turn(at: int) -> tuple[float, bool, int]:
        claim = wanting[at]
        steps[at] = claim.curve.above(size := sizes[claim])
        return _price(claim, 0, size, *steps[at]).job, size >= claim.size, at

    def owners_turn(owner: str) -> tuple[float, bool, int, str]:
        _, is_new, at = jobs[owner][0]
        price = _price(wanting[at], share[owner], sizes[wanting[at]], *steps[at])
        return price.owner, is_new, at, owner

    for _, equals in groupby(range(len(wanting)), key=lambda at: wanting[at].job.priority):
        jobs: defaultdict[str, list[tuple[float, bool, int]]] = defaultdict(list)
        for at in equals:
            heapq.heappush(jobs[wanting[at].job.owner], turn(at))
        owners = sorted(map(owners_turn, jobs))
        while owners:
            *_, owner = heapq.heappop(owners)
            *_, at = heapq.heappop(jobs[owner])
            claim = wanting[at]
            if take(claim, workers := steps[at][0] - sizes[claim]):
                sizes[claim] += workers
                share[owner] += workers * claim.cost
                if sizes[claim] < claim.want:
                    heapq.heappush(jobs[owner], turn(at))
            if jobs[owner]:
                heapq.heappush(owners, owners_turn(owner))
    return sizes


def _first_fit(pool: Pool, floors: Mapping[Claim, int] | None) -> Callable[[Claim, int], bool]:
    """Returns `take(claim, workers)`, which reserves all or none of them in a copy of the pool.

    `floors` are the workers that each job has outside that room; None for nodes yet to come.
    """
    cpu_units, gpus = pool.cpu_units.tolist(), pool.gpus.tolist()
    open_nodes: dict[object, list[int]] = {}

    def take(claim: Claim, workers: int) -> bool:
        shape, closed = claim.shape, frozenset() if floors is None else claim.barred
        if (key := claim if shape.per_node else (shape, closed)) not in open_nodes:
            if shape.per_node and floors is not None:
                closed = closed.union(sorted(claim.nodes)[claim.size - floors[claim] :])
            open_nodes[key] = np.flatnonzero(pool.room(shape, closed))[::-1].tolist()
        nodes = open_nodes[key]
        taken: list[int] = []
        while nodes and len(taken) < workers:
            node = nodes[-1]
            if cpu_units[node] >= shape.cpu_units and (not shape.gpus or gpus[node] >= shape.gpus):
                cpu_units[node] -= shape.cpu_units
                gpus[node] -= shape.gpus
                taken.append(nodes.pop() if shape.per_node else node)
            else:
                nodes.pop()
        if len(taken) == workers:
            return True
        for node in taken:
            cpu_units[node] += shape.cpu_units
            gpus[node] += shape.gpus
        nodes.extend(reversed(dict.fromkeys(taken)))
        return False

    return take
