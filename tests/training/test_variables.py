"""State that nobody tracked ends as in an undisturbed job, or the job stops and names it."""

import pytest
import torch

from tests.support.cases import (
    REGRESSION,
    assert_close,
    ends_as_calm,
    failure,
    reference,
    script,
    upset,
)
from tests.support.jobs import Job, run

SETUP = REGRESSION + "model.to(device)\nopt = torch.optim.SGD(model.parameters(), lr=0.05)\n"
TRACK = "run.track(model=model, opt=opt)"
STEPS = "run.steps(data, batch_size=8, micro_batch_size=2, max_steps=12, shuffle=False)"
UPDATE = "opt.zero_grad(); loss = step.backward(loss_fn); opt.step()"
PLAIN = "opt.zero_grad(); loss = loss_fn(batch); loss.backward(); opt.step()"

MANY_KINDS = """
import argparse, collections, dataclasses, enum, itertools, time
import helpers

class Phase(enum.Enum):
    EARLY = 1
    LATE = 2

@dataclasses.dataclass
class Meter:
    total: float = 0.0

def counter():
    count = 0
    def next_count():
        nonlocal count
        count += 1
        return count
    return next_count

def gentle(): return 0.5
def strong(): return 2.0

schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda n: 0.9**n)
average = torch.optim.swa_utils.AveragedModel(model)
shadow = [p.detach().clone() for p in model.parameters()]
own = torch.Generator().manual_seed(1), np.random.default_rng(2), random.Random(3)
args, meter, next_count = argparse.Namespace(noise=1.0), Meter(), counter()
recent, seen, turns = collections.deque(maxlen=3), np.zeros(12), itertools.cycle([1.0, 0.5, 2.0])
first = torch.zeros(1); alias = first
model.sharpness, started = 1.0, time.time()

def train():
    best, best_model, history = math.inf, None, []
    phase, strength, alias = Phase.EARLY, gentle, first
    for number, STEP in enumerate(LOOP):
        UPDATE
        schedule.step(); average.update_parameters(model)
        noise = torch.randn(1, generator=own[0]).item() + own[1].normal() + own[2].random()
        with torch.no_grad():
            model[2].bias += 0.01 * noise * args.noise * strength() * next(turns) * model.sharpness
        for kept, weight in zip(shadow, model.parameters()):
            kept.data.lerp_(weight.data, 0.1)
        args.noise *= 0.9; model.sharpness += 0.1; helpers.calls += 1
        meter.total += loss.item(); recent.append(Meter(loss.item())); seen[number] = next_count()
        history.append({"number": number, "loss": loss.item()})
        elapsed, log = time.time() - started, lambda: None
        if number == 1:
            phase, strength, alias = Phase.LATE, strong, torch.ones(1)
            group, order, view = opt.param_groups[0], iter(range(20)), model[2].bias.detach()
        if number > 1:
            group["weight_decay"] = next(order) / 100 + view.item() / 1000 + 0.01
        if abs(number - 2) < best:
            best, best_model = abs(number - 2), copy.deepcopy(model)
    numbers = [best, phase.value, meter.total, helpers.calls, number, *(it.total for it in recent)]
    weights = best_model.state_dict(), average.state_dict(), model.state_dict(), shadow
    return numbers, weights, history, torch.tensor(seen), first, alias, loss.detach()

found = train()
result = lambda: found
"""


def test_plain_variables_of_many_kinds_end_as_in_a_plain_loop(tmp_path):
    ported = MANY_KINDS.replace("UPDATE", UPDATE).replace("STEP", "step").replace("LOOP", STEPS)
    job = upset(tmp_path, script(SETUP, TRACK, ported), 3, 6, 9, files={"helpers.py": "calls = 0"})
    plain = MANY_KINDS.replace("UPDATE", PLAIN).replace("STEP", "batch")
    plain = plain.replace("LOOP", "batches(x, y, size=8, epochs=3)[:12]")
    plain = plain.replace("import helpers", "helpers = argparse.Namespace(calls=0)")
    assert_close(job.load(), reference(SETUP, plain))


def test_what_only_the_leader_sets_outlives_it(tmp_path):
    train = f"""
    best, best_weights, rows, everyones = math.inf, None, [], []
    wide, long = torch.zeros(20_000), [0] * 5000
    for step in {STEPS}:
        {UPDATE}
        if run.is_leader and abs(step.index - 4) < best:
            best, best_weights = abs(step.index - 4), copy.deepcopy(model.state_dict())
            run.state["best at"] = step.index
            wide = wide + step.index
            rows.append(step.index); long.append(step.index)
        everyones.append(step.index)
    if run.is_leader:
        rows.append(99)
    for step in {STEPS}:
        {UPDATE}
    result = lambda: (best, best_weights, rows, everyones, run.state, wide, long)
    """
    found = ends_as_calm(tmp_path, script(SETUP, TRACK, train), 2, 7, 15)
    assert (found[0], found[2:5]) == (0, ([0, 1, 2, 3, 4, 99], list(range(12)), {"best at": 4}))


CURRICULUM = """
scale = 1.0

class Harder:
    def __init__(self):
        self.level, self.cache, self.noise = 0, {}, np.random.default_rng()
    def __len__(self):
        return 40
    def __getitem__(self, index):
        row = self.cache.setdefault(index, x[index].clone())
        return row * (1 + self.level) * scale + self.noise.normal() / 10, y[index]

data = Harder()
cut = dict(batch_size=8, micro_batch_size=2, loader_workers=run.params["loaders"])
for step in run.steps(data, max_steps=8, **cut):
    opt.zero_grad(); step.backward(loss_fn); opt.step()
    data.level += step.index == 1
    scale *= 0.5 if step.index == 3 else 1
"""


def test_a_curriculum_reaches_loader_processes_and_a_datasets_generator_any_pool(tmp_path):
    text = script(SETUP, TRACK, CURRICULUM)
    calm = run(tmp_path, text, exact=True, params={"loaders": 0})
    assert upset(tmp_path, text, 1, 3, 6, params={"loaders": 1}).report.digest == calm.report.digest
    flat = run(tmp_path, text.replace("index == 1", "index == 99"), params={"loaders": 0})
    assert not torch.allclose(flat.load()["0.weight"], calm.load()["0.weight"])


@pytest.mark.slow
def test_a_stream_that_changes_between_epochs_and_has_its_own_generator(tmp_path):
    train = """
    class Rows(torch.utils.data.IterableDataset):
        level, read, order = 1, 0, random.Random(7)
        def __iter__(self):
            for index in range(12):
                self.read += 1
                yield x[index] * self.level + self.order.random(), y[index]

    data = Rows()
    data.order = random.Random(7)
    for step in run.steps(data, batch_size=4, micro_batch_size=2, epochs=4):
        opt.zero_grad(); step.backward(loss_fn); opt.step()
        data.level += step.ends_epoch
    """
    ends_as_calm(tmp_path, script(SETUP, TRACK, train), 4, 7, 10)


LOADER = "torch.utils.data.DataLoader(x, batch_size=2)"
STREAM = """
class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((x[n] * self.level, y[n]) for n in range(40))
data = Rows(); data.level = 1
"""


@pytest.mark.parametrize(
    ("before", "within", "named"),
    [
        (f"import itertools; side = itertools.cycle({LOADER})", "next(side)", "iterator side is"),
        (f"side = (it for it in {LOADER})", "next(side)", "iterator side is"),
        ("data = list(data)", "data.append(data[0])", "length of 'dataset' from 40 to 41"),
        (STREAM, "data.level += 1", "A step has changed dataset.level"),
        (
            "inner = loss_fn; loss_fn = lambda it: run.state.update(seen=1) or inner(it)",
            "pass",
            "run.state.seen is changed by loss_fn",
        ),
    ],
    ids=["loader", "generator", "length", "stream", "run.state"],
)
def test_what_cannot_be_saved_is_refused_in_the_first_steps(tmp_path, before, within, named):
    loop = f"for step in {STEPS}:\n    {UPDATE}\n    {within}"
    job = failure(tmp_path, SETUP, TRACK, before, loop, workers=1)
    assert named in job.report.reason and job.report.step <= 2


def test_a_value_that_could_not_be_saved_stops_the_job_only_if_it_is_used(tmp_path):
    train = f"""
    scale = lambda: 1.0
    for step in {STEPS}:
        {UPDATE}
        if step.index == 1:
            scale = lambda: 0.5
        if step.index == 8:
            print(scale())
    """
    with Job(tmp_path, script(SETUP, TRACK, train), 1, [4]) as job:
        job.run_to(4)
        job.stop()
        job.resume(1)
        report = job.fail()
    assert report.step == 8 and report.reason.startswith("scale is used after a worker joined")
    assert "print(scale())" in report.error


@pytest.mark.slow
def test_timers_progress_bars_and_trackers_stop_nothing(tmp_path):
    train = f"""
    import datetime, logging, tempfile, time
    from rich.progress import track

    class Tracker:
        def __init__(self):
            self.file = open(os.devnull, "w")

    tracker, log, last = None, logging.getLogger("train"), time.perf_counter()
    began = datetime.datetime.now()
    for epoch in range(2):
        scratch = tempfile.mkdtemp()
        for step in track({STEPS}, disable=True):
            {UPDATE}
            pause, last = time.perf_counter() - last, time.perf_counter()
            took, began = datetime.datetime.now() - began, datetime.datetime.now()
            path = run.output_dir / "latest"
            samples = next(iter({LOADER}))
            with open(f"{{scratch}}/file", "w") as file:
                file.write("mine")
            if run.is_leader:
                tracker = tracker or Tracker()
                print(step.index, file=tracker.file)
        assert path.parent == run.output_dir and step.index == 12 * epoch + 11
        os.system(f"rm -r {{scratch}}")
    """
    ends_as_calm(tmp_path, script(SETUP, TRACK, train), 5, 14, 20)


@pytest.mark.slow
def test_a_leader_that_dies_with_a_large_variable_of_its_own_fails_the_job_by_name(tmp_path):
    train = f"""
    from surefoot.workers.elastic.leaders_variables import LeadersVariables
    send = LeadersVariables.send_large
    LeadersVariables.send_large = lambda it: (it.group.rank or die_once(), send(it))
    for step in {STEPS}:
        {UPDATE}
        if run.is_leader:
            wide = torch.zeros(20_000)
    """
    assert "before it had passed on wide" in failure(tmp_path, SETUP, TRACK, train).report.reason
