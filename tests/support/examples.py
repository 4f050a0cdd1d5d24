"""The examples as jobs, each from its own job.yaml."""

from pathlib import Path

from surefoot.jobs.parsing import parse_spec
from tests.support.jobs import Job

ROOT = Path(__file__).parents[2]


def example(name, folder, workers, overrides, patience=120, **more):
    source = ROOT / "examples" / name
    spec = parse_spec((source / "job.yaml").read_text(), overrides)
    fields = spec.model_dump(exclude={"workers", "resources"}, exclude_defaults=True)
    job = Job(folder, (source / "train.py").read_text(), **(fields | more))
    job._patience = patience
    job.resize(workers)
    return job


def calm_and_disturbed(name, folder, overrides, stops, **more):
    """On one worker; and then through a grow, the leader's death, its replacement and a shrink."""
    grow, kill, replaced, shrink = stops
    with example(name, folder, 1, overrides, **more) as calm:
        calm.succeed()
    with example(name, folder, 1, overrides, breakpoints=stops, **more) as job:
        job.run_to(grow)
        job.resize(2)
        leader, second = job.run_to(kill).workers
        job.kill(leader)
        job.run_to(replaced)
        survivor, replacement = job.run_to(shrink).workers
        assert (survivor.pid, replacement.state) == (second.pid, "training")
        job.resize(1)
        job.succeed()
    assert not job.events("resumed")
    assert job.report.digest == calm.report.digest is not None
    assert job.metric("loss") == calm.metric("loss")
    return calm, job
