"""Scripts that end before their last step, and what the job then says."""

from tests.support import mlp
from tests.support.jobs import Job, run


def test_a_script_that_exits_in_its_loop_has_ended_early(tmp_path):
    script = mlp.script(before_backward="if step.index == 5:\n    raise SystemExit(0)")
    report = run(tmp_path, script).report
    assert (report.step, report.total_steps) == (6, mlp.STEPS)
    assert report.reason == f"The script ended early, after 6 of {mlp.STEPS} steps."


def test_os_exit_in_the_loop_is_named_with_its_code_and_step_and_what_it_undoes(tmp_path):
    leave = "if step.index == 10:\n    print('last words', end='')\n    os._exit(0)"
    text = mlp.script(before_backward=leave)
    with Job(tmp_path, text, 1, [9], checkpoint={"every_steps": 4}) as job:
        job.run_to(9)  # a checkpoint that came later would earn the job another try
        job.until(lambda _: 8 in [event.step for event in job.events("checkpoint")])
        report = job.fail()
    assert "at about step 10. The last time, its script called os._exit(0)." in report.reason
    assert job.lines().count("last words") == 3
    rollbacks = [event.data for event in job.events("rollback")]
    assert len(rollbacks) == 2 and all(it["to"] + it["steps"] == 10 for it in rollbacks)


def test_os_exit_after_the_loop_is_the_scripts_end(tmp_path):
    never_ends = "import threading; threading.Thread(target=threading.Event().wait).start()"
    job = run(tmp_path, mlp.script(setup=never_ends) + "os._exit(0)\n", workers=2)
    mlp.assert_matches_reference(job)
    assert (job.report.reason, job.report.total_steps) == ("Finished 12 steps.", 12)


def test_a_resume_counts_the_steps_that_the_last_attempt_did_not_save(tmp_path):
    fail = "if step.index == 10 and once('failed'):\n    raise ValueError"
    with Job(tmp_path, mlp.script(before_backward=fail), checkpoint={"every_steps": 8}) as job:
        job.until(lambda report: report.phase == "failed")
        saved = max((event.step for event in job.events("checkpoint")), default=0)
        job.resume(1)
        job.succeed()
    assert [event.data for event in job.events("rollback")] == [{"steps": 10 - saved, "to": saved}]
