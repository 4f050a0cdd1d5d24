"""Gang admission: a job gets all of its `min` workers, or none."""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import groupby

from surefoot.scheduling import reasons
from surefoot.scheduling.model import Shape
from surefoot.scheduling.plan import Claim, Plan
from surefoot.scheduling.reclaim import may_stop, preempt_for, shrink_for


def admit_all(plan: Plan) -> list[Claim]:
    """Returns the jobs that lacked their `min`, in the order in which they were served."""
    admission = _Admission(plan)
    served = []
    for claim in _admission_order(plan):
        served.append(claim)
        if claim.job.status == "queued":
            admission.start(claim)
        elif not claim.requeue:
            admission.repair(claim)
    return served


def _admission_order(plan: Plan) -> Iterator[Claim]:
    """By priority; then jobs already under way; then the oldest job of the owner who has least."""
    short = [c for c in plan.claims if c.job.status != "stopping" and c.size < c.job.min]
    short.sort(key=lambda claim: -claim.job.priority)
    for _, equals in groupby(short, key=lambda claim: claim.job.priority):
        queues: defaultdict[str, deque[Claim]] = defaultdict(deque)
        for claim in sorted(equals, key=lambda claim: claim.job.status == "queued"):
            if claim.job.status == "started" or claim.job.promised:
                yield claim
            else:
                queues[claim.job.owner].append(claim)
        owners = [(plan.guaranteed[o], queue[0].job.queued_at, o) for o, queue in queues.items()]
        heapq.heapify(owners)
        while owners:
            *_, owner = heapq.heappop(owners)
            yield queues[owner].popleft()
            if queues[owner]:
                oldest = queues[owner][0].job.queued_at
                heapq.heappush(owners, (plan.guaranteed[owner], oldest, owner))


class _Admission:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.waiting = 0
        self.others = reasons.held_by_others(plan.nodes)
        started = [claim for claim in reversed(plan.claims) if claim.job.status == "started"]
        self.running = sorted(started, key=lambda claim: claim.job.priority)
        self.donors = [claim for claim in started if claim.spare > 0]
        # How many workers fitted in each failed attempt, by shape and victims. Admitting a job only
        # lowers that, so most of a long queue is turned down without a search.
        self.found: dict[tuple[Shape, tuple[Claim, ...]], int] = {}

    def start(self, claim: Claim) -> None:
        plan, job = self.plan, claim.job
        if (ceiling := plan.ceiling(claim.shape)) < job.min:
            claim.never_fits = ceiling + plan.lost.total(claim.shape) < job.min
            explain = reasons.never_fits if claim.never_fits else reasons.nodes_were_lost
            claim.reason = explain(job, ceiling)
            return
        room = self._by_shrinking(claim)
        coming = plan.future.total(claim.shape) if room < job.min else 0
        patient = plan.now - job.since < plan.policy.node_patience
        if room < job.min and not (patient and room + coming >= job.min):
            room = self._by_stopping(claim, room)
        if claim.size:
            plan.admit(claim)
            return
        if room + coming >= job.min:
            self._wait_for_nodes(claim, reserve=patient)
        else:
            claim.reason = reasons.no_room(job, room + coming, self.waiting, self.others)
        self.waiting += 1

    def repair(self, claim: Claim) -> None:
        """For a started job that lost workers, or whose `min` was raised."""
        plan, job = self.plan, claim.job
        start = plan.mark()
        plan.place(claim, job.min - claim.size)
        shrink_for(plan, claim, job.min - claim.size, self.donors)
        if claim.size < job.min and not self._new_nodes_suffice(claim):
            self._use_avoided_nodes(claim)
        if claim.size < job.min and not self._new_nodes_suffice(claim):
            preempt_for(plan, claim, may_stop(plan, claim, self.running))
        if claim.size < job.min:
            if (claim.size and any(job.training.values())) or plan.avoided(job, lately=True):
                plan.ask_for_nodes(claim, job.min - claim.size)
            else:
                # It cannot train below its `min`, and holding those workers could deadlock.
                plan.undo(start)
                plan.requeue(claim, reasons.lost_its_room(job))
        self.found.clear()

    def _new_nodes_suffice(self, claim: Claim) -> bool:
        avoided_since = min(claim.job.avoid.values(), default=self.plan.now)
        if self.plan.now - avoided_since >= self.plan.policy.node_patience:
            return False
        if claim.job.avoid and not any(claim.job.training.values()):
            return False  # it would be queued to wait for them, and forget what it avoids
        return claim.size + self.plan.future.total(claim.shape) >= claim.job.min

    def _use_avoided_nodes(self, claim: Claim) -> None:
        plan, job, barred = self.plan, claim.job, claim.barred
        claim.barred = plan.avoided(job, lately=True)
        # Its own places first, or a starting worker would be sent from one such node to another.
        for node in sorted((barred - claim.barred) & claim.present.keys()):
            had = claim.present[node] - claim.nodes.get(node, 0)
            room = plan.free.room_on(claim.shape, node)
            plan.move(claim, node, min(had, room, job.min - claim.size))
        plan.place(claim, job.min - claim.size)
        shrink_for(plan, claim, job.min - claim.size, self.donors)
        claim.barred = barred

    def _by_shrinking(self, claim: Claim) -> int:
        """Place a queued job in free and spare room, if it fits. Returns the room found."""
        plan, need = self.plan, claim.job.min
        if (room := self.found.get((claim.shape, ()), need)) < need:
            return room
        mark = plan.mark()
        if plan.place(claim, need) < need:
            self.donors = [donor for donor in self.donors if donor.spare > 0]
            shrink_for(plan, claim, need - claim.size, self.donors)
        if (room := claim.size) < need:
            plan.undo(mark)
            self.found[claim.shape, ()] = room
        return room

    def _by_stopping(self, claim: Claim, room: int) -> int:
        victims = tuple(may_stop(self.plan, claim, self.running))
        need = claim.job.min
        if not victims:
            return room
        if (found := self.found.get((claim.shape, victims), need)) < need:
            return found
        coming = self.plan.future.total(claim.shape)
        if room + coming + _most_freed(victims, claim.shape) < need:
            return room
        if (found := preempt_for(self.plan, claim, victims)) < need:
            self.found[claim.shape, victims] = found
        else:
            self.found.clear()
        return found

    def _wait_for_nodes(self, claim: Claim, *, reserve: bool) -> None:
        plan, job = self.plan, claim.job
        mark = plan.mark()
        here = plan.place(claim, job.min)
        claim.keep = frozenset(claim.nodes)
        if not reserve:  # the nodes may never come, so others may use the room meanwhile
            plan.undo(mark)
        elif here:
            self.found.clear()
        plan.ask_for_nodes(claim, job.min - here)
        plan.guaranteed[job.owner] += job.min * claim.cost
        claim.promised = True
        claim.reason = reasons.waiting_for_nodes(job, here, claim.demand, overdue=not reserve)


def _most_freed(victims: Sequence[Claim], shape: Shape) -> int:
    """An upper bound on the workers of this shape that fit where the victims are."""
    workers: defaultdict[Shape, int] = defaultdict(int)
    for victim in victims:
        workers[victim.shape] += victim.size
    return sum(
        count
        * math.ceil(max(held.cpu_units / shape.cpu_units, held.gpus / (shape.gpus or math.inf)))
        for held, count in workers.items()
    )
