from surefoot.protocol.reports import Report
from surefoot.store.control import read_job
from surefoot_actors.controller.transitions import after_report

pytest_plugins = ["tests.support.service"]


def test_the_scheduler_is_given_the_workers_that_the_state_needs_as_the_least(api):
    api.move(job_id := api.submit(), "running")
    with api.service.database.read() as connection:
        job = read_job(connection, job_id)

    def columns(least):
        report = Report("running", "Training", 1, least_workers=least)
        return after_report(job, report, 0, None, None).columns

    assert columns(5)["spec"].workers.min == 5
    assert "spec" not in columns(1)
