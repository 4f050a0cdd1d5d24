"""Unchanged Trainer and Lightning scripts: under plain Python, and as jobs.

A script ends by saving what is compared to `result.pt`.
"""

import multiprocessing
import os
import runpy
import sys
import textwrap
from contextlib import contextmanager
from multiprocessing import forkserver

import pytest
import torch

from tests.support.jobs import Job


@contextmanager
def preloading(*modules):
    """Workers are forked from a process of their own that has these, which take seconds to load."""
    server = forkserver.ForkServer()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("PYTHONHASHSEED", "0")
        patch.setattr(forkserver, "connect_to_new_process", server.connect_to_new_process)
        patch.setattr(forkserver, "set_forkserver_preload", lambda _: None)
        server.set_forkserver_preload([*modules, __name__, "surefoot.workers.prewarm"])
        yield
    server._stop()


def _run_plainly(folder, env):
    os.chdir(folder)
    os.environ.update(env)
    multiprocessing.set_start_method(None, force=True)
    sys.argv = ["train.py"]
    runpy.run_path("train.py", run_name="__main__")


def plainly(folder, script, **env):
    """What `python train.py` gives."""
    (folder := folder / f"plain{len(list(folder.iterdir()))}").mkdir()
    (folder / "train.py").write_text(textwrap.dedent(script))
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=_run_plainly, args=(folder, env))
    process.start()
    process.join()
    assert process.exitcode == 0
    return torch.load(folder / "result.pt"), folder


def job_of(folder, script, workers=2, breakpoints=(), **spec):
    return Job(folder, script, workers, breakpoints, kind="trainer", device="cpu", **spec)


def calmly(folder, script, workers=2, **spec):
    with job_of(folder, script, workers, **spec) as job:
        job.succeed()
    return job


def disturbed(folder, script, stops=(2, 4, 7), **spec):
    """Through a join, the leader's death, and a pause after which two workers resume."""
    join, kill, pause = stops
    with job_of(folder, script, 1, stops, **spec) as job:
        job.run_to(join)
        job.resize(2)
        job.kill(job.run_to(kill).workers[0])
        job.run_to(pause)
        job.stop()
        job.resume(2)
        job.succeed()
    lost = [event.data["cause"] for event in job.events("worker_lost")]
    assert lost == ["crashed"] and len(job.events("resumed")) == 1, job.story()
    return job


def refusal_of(folder, script, workers=1, **spec):
    with job_of(folder, script, workers, **spec) as job:
        return job.fail().reason


def assert_same(got, expected, tolerance=2e-5, where="result"):
    if isinstance(expected, dict):
        assert got.keys() == expected.keys(), where
        for key in expected:
            assert_same(got[key], expected[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(got) == len(expected), f"{where}: {got} and {expected}"
        for number, pair in enumerate(zip(got, expected, strict=True)):
            assert_same(*pair, tolerance, f"{where}[{number}]")
    elif isinstance(expected, float | torch.Tensor):
        torch.testing.assert_close(
            got, expected, atol=tolerance, rtol=tolerance, msg=lambda text: f"{where}: {text}"
        )
    else:
        assert got == expected, where


def assert_as_plain(job, folder, script, **env):
    assert_same(job.load("result.pt"), plainly(folder, script, **env)[0])


def warnings_of(job):
    return [event.message for event in job.events("warning")]
