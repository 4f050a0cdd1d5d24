import re
import subprocess
import sys
from dataclasses import replace

from surefoot.protocol.reports import Report, WorkerInfo
from surefoot.store.control import Notes, OpenJob, read_job
from surefoot_actors.controller.transitions import after_report

pytest_plugins = ["tests.support.service"]


def test_time_left_counts_the_pauses_between_steps_and_follows_a_resize(api):
    api.move(job_id := api.submit(), "running")
    with api.service.database.read() as connection:
        job = read_job(connection, job_id)

    def report(now, step, workers):
        nonlocal job
        training = tuple(WorkerInfo(f"w{n}", "node", "training") for n in range(workers))
        said = Report("running", "Training", step, 2000, training)
        columns = dict(after_report(job, said, now, None, None).columns)
        job = OpenJob(job.row, Notes(**columns.pop("notes")))
        job = replace(job, row=replace(job.row, **columns))
        return job.row.seconds_left

    for second in range(120):  # 50 steps of 0.1 s, and then a pause of 3 s
        step = 50 * (second // 8) + min(50, 10 * (second % 8))
        left = report(second, step, 1)
        assert second < 30 or 0.85 < left / ((2000 - step) * 0.16) < 1.15
    for second in range(120, 135):
        left = report(second, step := step + 20, 2)
    assert left == (2000 - step) * 0.05


def test_status_shows_the_time_left(api):
    api.move(job := api.submit(), "running", step=25, total_steps=100, step_seconds=2)
    command = [sys.executable, "-m", "surefoot_api.cli", "status", job]
    assert re.search(r"Time left +2m30s", subprocess.check_output(command, text=True))
