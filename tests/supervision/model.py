"""A worker reduced to the protocol of workers/elastic.py, as a generator that yields to wait."""

from collections import defaultdict, deque

from surefoot.protocol import messages as m

STATELESS = -1


class Interrupted(Exception):
    pass


class Group:
    def __init__(self, members):
        self.members = members
        self.said = defaultdict(dict)  # by transfer, then by member
        self.left = set()


class ModelWorker:
    def __init__(self, world, name, node):
        self.world, self.name, self.node = world, name, node
        self.inbox, self.outbox, self.latest = deque(), deque(), {}
        self.held = 0  # ticks for which its messages have been delayed
        self.dead = self.greeted = self.stuck = self.blocks = False
        self.harmed = False  # a fault has given the supervisor a reason to evict it
        self.frozen_until = self.slow_until = 0.0
        self.rounds, self.step = STATELESS, 0
        self.generation = self.ticks = self.transfers = 0
        self.activity, self.in_step = "script", False
        self.group, self.working, self.park_agreed = None, False, False
        self.life = self._live()

    def send(self, message):
        self.outbox.append(message)

    def receive(self, message):
        self.latest[type(message)] = message
        if isinstance(message, m.Leave):
            self.world.end_process(self)
        elif isinstance(message, m.Probe):
            peers = frozenset(n for n in message.members if self.world.answers(self, n))
            self.send(m.Reached(message.probe, peers - {self.name}))

    def beat(self):
        step = self.step if self.rounds != STATELESS else None
        stack = "train.py:1" if self.stuck else ""
        facts = self.ticks, max(0, self.rounds), self.generation, self.activity, self.in_step
        return m.Beat(*facts, step, stack=stack)

    def _order(self, kind):
        return getattr(self.latest.get(kind), "generation", 0)

    @property
    def _outdated(self):
        return self._order(m.Regroup) > self.generation

    def _do(self, activity):
        self.activity, self.ticks = activity, self.ticks + 1

    def _wait(self, until):
        while not until():
            yield

    def _dawdle(self, most):
        for _ in range(self.world.random.randint(0, most)):
            yield

    def _live(self):
        world = self.world
        yield from self._dawdle(2)
        self.greeted = True
        self.send(m.Hello(0))
        yield from self._wait(lambda: m.Begin in self.latest)
        if self.latest[m.Begin].founder:
            self.rounds, self.step = 0, world.checkpoint
            self.send(m.Restored(self.step, None))
        yield from self._dawdle(2)
        self.send(m.Ready())
        yield from self._wait(lambda: self._outdated)
        self.in_step = True
        yield from self._admit()
        self.send(m.Admitted())
        shown = 0
        while self.step < world.steps:
            yield from self._round()
            self.step += 1
            if shown != self.generation:
                shown = self.generation
                self.send(m.Stepped(shown, self.step))
            if self.step % 4 == 0 and self.group.members[0] == self.name:
                self.send(m.Saved(self.step, 0.0))
            if self.park_agreed and self.step < world.steps:
                yield from self._admit()
        self.send(m.Finished(self.step, "digest"))
        yield from self._wait(lambda: False)

    def _gather(self, word):
        """It may end on some members and fail on others, and never ends across a partition."""
        group, world, self.transfers = self.group, self.world, self.transfers + 1
        said = group.said[self.transfers]
        said[self.name] = word
        self._do("waiting")
        while self.blocks and len(group.members) > 1:
            yield
        while True:
            gone = any(n in group.left or world.has_hung_up(n) for n in group.members)
            whole = len(said) == len(group.members) and world.connected(group.members)
            if whole and not ((gone or self._outdated) and world.random.random() < 0.5):
                return [said[name] for name in group.members]
            if self._outdated or (gone and world.transport_raises):
                raise Interrupted
            yield

    def _break(self):
        self.working = False
        self.group.left.add(self.name)
        if not self._outdated:
            self.send(m.Broken(self.generation, "reset"))

    def _regroup(self, parked):
        """Returns whether a peer has finished this worker's round, and whether all are parked."""
        self._do("waiting")
        yield from self._wait(lambda: self._outdated)
        plan = self.latest[m.Regroup]
        if self.group:
            self.group.left.add(self.name)
        self.group = self.world.groups.setdefault(plan.generation, Group(plan.members))
        self.generation, self.working, self.transfers = plan.generation, True, 0
        self._do("waiting")
        self.send(m.Arrived(self.generation))
        if len(plan.members) > 1:
            yield from self._wait(
                lambda: self._outdated or self._order(m.Connect) == plan.generation
            )
            if self._outdated:
                raise Interrupted
        rows = yield from self._gather((self.rounds, parked, self.park_agreed))
        ahead = max(rows)
        if ahead[0] == STATELESS:
            self.send(m.Stateless(self.generation))
            yield from self._wait(lambda: self._outdated)
            raise Interrupted
        assert self.rounds in (STATELESS, ahead[0], ahead[0] - 1), "two histories in one group"
        missed = self.rounds == ahead[0] - 1 != STATELESS
        self.park_agreed |= missed and ahead[2]
        return missed, all(row[1] for row in rows)

    def _round(self):
        while True:
            try:
                if self._outdated or not self.working:
                    missed, _ = yield from self._regroup(parked=False)
                    if missed:
                        break
                self._do("compute")
                yield
                yield from self._wait(lambda: not self.stuck and self.world.now >= self.slow_until)
                words = yield from self._gather((self.step, self._order(m.Park) == self.generation))
                assert {step for step, _ in words} == {self.step}, "members at different steps"
                self.park_agreed |= any(park for _, park in words)
                break
            except Interrupted:
                self._break()
        self.rounds += 1

    def _admit(self):
        while True:
            try:
                if self.working and not self._outdated:
                    yield from self._park()
                missed, all_parked = yield from self._regroup(parked=True)
                if missed:
                    break
                if all_parked:
                    self.rounds, self.step = max(
                        (yield from self._gather((self.rounds, self.step)))
                    )
                    yield from self._gather(None)
                    break
            except Interrupted:
                self._break()
        self.rounds, self.park_agreed = self.rounds + 1, False

    def _park(self):
        self._do("parked")
        self.send(m.Parked(self.generation, self.step))
        yield from self._wait(lambda: self._outdated or self._order(m.Save) == self.generation)
        if not self._outdated:
            assert self.rounds != STATELESS, "asked to save a state that it does not hold"
            self.send(m.Saved(self.step, 0.0, self.generation))
            yield from self._wait(lambda: self._outdated)
