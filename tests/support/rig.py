"""A job's pure state machine, with a clock of the test's own."""

from dataclasses import replace

from surefoot.jobs.spec import JobSpec
from surefoot.protocol import messages as m
from surefoot.protocol.reports import Launch, Orders
from surefoot.supervision.actions import Emit
from surefoot.supervision.membership import Membership
from surefoot.supervision.roster import Status


class Rig:
    def __init__(self, nodes, train=True, **spec):
        spec = JobSpec(entrypoint="train.py", workers=sum(nodes.values()), **spec)
        self.machine = Membership(Launch("job", 1, spec, "", ""))
        self.machine.order(Orders(nodes))
        self.now, self.ticks, self.actions = 0.0, 0, []
        self.advance()
        if train:
            self.train()

    def advance(self):
        self.actions += self.machine.advance(self.now)

    def say(self, name, *messages):
        for message in messages:
            self.machine.hear(self.now, name, message)
        self.advance()

    def starting(self):
        while not (found := [w.id for w in self.machine.roster.having(Status.STARTING)]):
            self.wait(1)
        return found

    def train(self, step=5):
        names = self.starting()
        for name in names:
            self.say(name, m.Hello(1), m.Ready())
        for name in names:
            self.say(name, m.Admitted(), m.Stepped(self.machine.generation.number, step))
        return names

    def wait(self, seconds, busy=(), **still):
        """`busy` workers make progress, and those in `still` repeat the given beat."""
        for _ in range(round(seconds * 2)):
            self.now, self.ticks = self.now + 0.5, self.ticks + 1
            generation = self.machine.generation.number
            for name in busy:
                self.say(name, m.Beat(self.ticks, generation=generation))
            for name, beat in still.items():
                self.say(name, replace(beat, generation=generation))
            self.advance()

    def exit(self, name, cause):
        self.machine.exited(self.now, name, cause, "it went.")
        self.advance()

    def told(self, kind):
        return [a for a in self.actions if isinstance(a, Emit) and a.kind == kind]

    def lost(self):
        return {event.worker: event.data["cause"] for event in self.told("worker_lost")}
