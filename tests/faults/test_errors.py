"""What is retried, how often, and what the job says when it gives up."""

import re

import pytest

from surefoot.workers.capture import BURST, RATE
from tests.support import mlp

pytestmark = [pytest.mark.ray, pytest.mark.timeout(900)]  # a test may start cold nodes


@pytest.mark.slow
def test_a_crash_at_one_step_is_tried_three_times(spread):
    crash = "if step.index == 5: os.kill(os.getpid(), 11)"
    script = mlp.script(setup="import resource; resource.setrlimit(4, (0, 0))", in_loss=crash)
    with spread(script, 2, [5]) as job:
        report = job.fail()
    assert report.reason.startswith("All workers were lost 3 times at about step 5")
    assert [cause for _, cause in job.losses()] == ["crashed"] * 6


@pytest.mark.slow
def test_an_allocation_that_fails_is_named_and_not_retried(spread):
    with spread(mlp.script(in_loss="if step.index == 5: torch.empty(1 << 46)"), 2) as job:
        report = job.fail()
    assert report.reason.startswith("Out of memory; lower micro_batch_size")
    assert "torch.empty(1 << 46)" in report.error
    assert len(job.events("worker_started")) == 2


@pytest.mark.slow
def test_workers_that_ray_ends_for_lack_of_memory_are_named_and_not_retried_for_ever(spread, site):
    """This node's memory monitor finds it full at all times."""
    node = site.add_node(RAY_memory_usage_threshold="0.0001", RAY_min_memory_free_bytes="-1")
    with spread(mlp.script(setup="import time; time.sleep(60)"), 1) as job:
        job.place(node)
        reason = job.fail().reason
    node.kill()
    assert reason.startswith("Out of memory: workers failed to start 6 times")


@pytest.mark.slow
def test_faults_of_the_machine_and_deaths_while_starting_use_up_no_tries(spread):
    script = mlp.script(
        setup="for n in range(3): die_once(f'start {n}')",
        in_loss="if step.index == 5 and any(once(f'disk {n}') for n in range(4)):\n"
        "    raise OSError(5, 'Input/output error')",
    )
    with spread(script, 1, [5]) as job:
        job.ends_undisturbed()
    assert [cause for _, cause in job.losses()] == ["crashed"] * 3 + ["faulty"] * 4
    assert job.steps_redone() == [5] * 4


@pytest.mark.slow
def test_a_leader_whose_machine_fails_in_a_step_is_replaced(spread):
    """To the loop, its exception looks like a `break`, which must not reach the replacement."""
    fault = "if step.index == 3 and run.is_leader and once('a'): raise OSError(5, 'I/O error')"
    with spread(mlp.script(in_loss=fault), 2, [6, 8]) as job:
        job.run_to(6)
        job.until(lambda _: len(job.events("worker_started")) == 3)
        assert [worker.state for worker in job.run_to(8).workers] == ["training"] * 2
        job.ends_undisturbed()
    assert [cause for _, cause in job.losses()] == ["faulty"] and job.steps_redone() == [0]


@pytest.mark.slow
def test_a_script_that_prints_without_end_trains_on_and_keeps_its_last_words(spread):
    flood = """
import subprocess
flood = subprocess.Popen(["yes", "again"])
def last_words():
    print(*["again"] * 50_000, sep="\\n")
    flood.kill(), flood.wait()
    print("\\nthe last word")
"""
    with spread(mlp.script(setup=flood, in_tail="last_words()"), 1) as job:
        job.ends_undisturbed()
    lines, seconds = job.lines(), job.records[-1].time - job.records[0].time
    assert BURST <= len(lines) <= BURST + RATE * (seconds + 1)
    notes = (re.fullmatch(r"\[(\d+) lines dropped: more than 500 a second\]", s) for s in lines)
    assert len(lines) + sum(int(note[1]) for note in notes if note) > 50_000
    assert lines[-1] == "the last word"
