"""`start_from`, secrets, the cache, and what a script leaves behind."""

import psutil
import pytest
import torch

from surefoot.checkpoints import catalog
from surefoot_harness.ray_cluster import alive
from surefoot_harness.waiting import until
from tests.support.cases import REGRESSION, assert_close, failure, script
from tests.support.jobs import Job, run

LOOP = """
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
run.track(model=model, opt=opt)
for step in run.steps(data, batch_size=8, micro_batch_size=2, epochs=run.params.get("epochs", 2)):
    opt.zero_grad()
    step.log(loss=step.backward(loss_fn))
    opt.step()
"""
TEXT = script(REGRESSION, LOOP)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run(tmp_path_factory.mktemp("finished"), TEXT, exact=True)


def test_a_fixed_script_goes_on_from_where_the_broken_one_failed(tmp_path, finished):
    policy = {"every_steps": 3}
    broken = failure(tmp_path, REGRESSION, LOOP + "    1 / (step.index - 7)", checkpoint=policy)
    assert catalog.list_checkpoints(broken.storage)[0].step == 6
    fixed = run(tmp_path, TEXT, 3, source=broken, start_from={"job": "broken"})
    assert list(fixed.metric("loss")) == [6, 7, 8, 9]
    assert_close(fixed.load(), finished.load())


def test_a_finished_job_trains_longer(tmp_path, finished):
    spec = {"exact": True, "params": {"epochs": 3}}
    longer = run(tmp_path, TEXT, 2, source=finished, start_from={"job": "it"}, **spec)
    assert list(longer.metric("loss")) == list(range(10, 15))
    assert longer.report.digest == run(tmp_path, TEXT, **spec).report.digest


def test_a_fine_tune_takes_only_the_weights(tmp_path, finished):
    first = "    run.state.setdefault('first', (step.index, len(opt.state)))\n    opt.zero_grad()"
    loop = LOOP.replace("lr=0.01", "lr=0.0").replace("    opt.zero_grad()", first)
    text = script(REGRESSION, loop, "result = lambda: (model.state_dict(), run.state['first'])")
    tuned = run(tmp_path, text, 2, source=finished, start_from={"job": "it", "only": ["model"]})
    assert_close(tuned.load(), (finished.load(), (0, 0)), 0)


@pytest.mark.parametrize(
    ("change", "only", "named"),
    [
        (("Linear(8, 1)", "Linear(8, 2)"), ["model"], "size mismatch for 2.weight"),
        (("model=model", "net=model"), ["model"], "start_from.only names ['model']"),
        (("model=model", "net=model"), None, "Only in the script: ['net']"),
    ],
)
def test_a_start_that_does_not_fit_is_refused_by_name(tmp_path, finished, change, only, named):
    start = {"job": "it", "only": only}
    with Job(tmp_path, TEXT.replace(*change), source=finished, start_from=start) as job:
        assert named in job.fail().reason


def test_a_secret_reaches_the_script_and_no_record(tmp_path):
    secret = "hf_s3cr3t-value"
    leaking = """
    print("token", token := os.environ["HF_TOKEN"], len(token))
    os.system("echo child $HF_TOKEN >&2")
    raise RuntimeError(f"bad token {token}")
    """
    job = failure(
        tmp_path, leaking, workers=1, secrets=["HF_TOKEN"], secret_values={"HF_TOKEN": secret}
    )
    assert secret not in repr((job.records, job.report))
    assert job.lines()[0].endswith(f" {len(secret)}") and job.lines()[1].startswith("child ")


def test_a_cache_is_filled_once_and_outlasts_the_job(tmp_path):
    caching = """
    with run.cache("data/set") as folder:
        if not (folder / "x.pt").exists():
            print("filling")
            torch.save(torch.randn(40, 4), folder / "x.pt")
        cached = torch.load(folder / "x.pt")
    """
    text = script(caching, REGRESSION.replace("torch.randn(40, 4)", "cached"), LOOP)
    first, second = (run(tmp_path, text, workers, exact=True) for workers in (3, 1))
    assert (first.lines(), second.lines()) == (["filling"], [])
    assert first.report.digest == second.report.digest


@pytest.mark.parametrize("ending", ["finish", "cancel", "kill"])
def test_no_process_that_a_script_started_is_left(tmp_path, ending):
    spawning = "import subprocess\nprint(subprocess.Popen(['sleep', '600']).pid)"
    text = script(spawning, REGRESSION, LOOP.replace("epochs=run", "loader_workers=1, epochs=run"))
    with Job(tmp_path, text, 2, [3]) as job:
        workers = job.run_to(3).workers
        started = [child.pid for w in workers for child in psutil.Process(w.pid).children()]
        assert len(started) == 4
        if ending == "kill":
            job.kill(*workers)
        elif ending == "cancel":
            job.stop("cancel")
        else:
            job.succeed()
        until(lambda: not any(map(alive, [*started, *(worker.pid for worker in workers)])))


def test_a_leader_that_dies_in_the_tail_alone_runs_it_again_from_the_checkpoint(tmp_path, finished):
    waiting = """
    if run.is_leader:
        while len(list(Path(os.environ["STORAGE"]).glob("**/manifest.json"))) < 1:
            pass
        die_once()
    """
    text = script("from pathlib import Path", REGRESSION, LOOP, waiting)
    job = run(tmp_path, text, exact=True, env={"STORAGE": str(tmp_path / "storage")})
    assert [event.step for event in job.events("resumed")] == [10]
    assert torch.equal(job.load()["0.weight"], finished.load()["0.weight"])
