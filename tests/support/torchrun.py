"""Jobs of `kind: torchrun`, whose scripts need not load torch."""

import textwrap

from tests.support.jobs import Job

PRELUDE = """
import json, os, pathlib, signal, subprocess, sys, time
rank = int(os.environ["RANK"])
folder = pathlib.Path(os.environ.get("SUREFOOT_CHECKPOINT_DIR", "."))
"""


def job_of(folder, script, workers=1, **spec):
    return Job(folder, PRELUDE + textwrap.dedent(script), workers, kind="torchrun", **spec)


def printed(job, word, times=1):
    def found():
        return [line.split()[1:] for line in job.lines() if line.startswith(word)]

    job.until(lambda _: len(found()) >= times)
    assert len(found()) >= times, job.story()
    return found()
