"""A real job on a real server, run from the browser."""

import os
import re
import signal

import pytest
from playwright.sync_api import expect

from surefoot_dashboard.sign_in_url import sign_in_link
from surefoot_harness.server import Server
from tests.support import paced
from tests.support.browser import until_drawn

pytestmark = pytest.mark.ray

LOSS = "[data-metric=loss]"


def marks(kind):
    return f"data.find((trace) => trace.name === '{kind}').x.length"


def test_sign_in_submit_watch_resize_see_a_kill_and_cancel(page, tmp_path):
    (tmp_path / "train.py").write_text(paced.SCRIPT)
    with Server(tmp_path / "home", "--cpus", 2, "--gpus", 0) as server:
        token = (server.home / "token").read_text().strip()
        link = sign_in_link(server.url, token)
        page.goto(link)
        expect(page.get_by_text("No jobs yet")).to_be_visible()

        page.get_by_role("link", name="Submit a job").click()
        page.get_by_label("Code").set_input_files(tmp_path / "train.py")
        spec = f"entrypoint: train.py\nheartbeat_timeout: 60\nenv: {{BRAKE: {tmp_path}}}"
        page.get_by_label("Spec").fill(spec)
        page.get_by_role("button", name="Submit").click()
        page.wait_for_url(re.compile(r"/jobs/\w+$"))
        job = page.url.rpartition("/")[2]

        seen = until_drawn(page, LOSS)[0]["x"][-1]
        until_drawn(page, LOSS, f"data[0].x.at(-1) > {seen}")

        page.get_by_role("button", name="Resize").click()
        page.get_by_label("Maximum workers").fill("2")
        page.keyboard.press("Enter")
        until_drawn(page, "#timeline", f"{marks('worker_joined')} === 2")

        both = server.until(job, lambda j: [w["state"] for w in j["workers"]] == ["training"] * 2)
        os.kill(both["workers"][0]["pid"], signal.SIGKILL)
        until_drawn(page, "#timeline", f"{marks('worker_lost')} === 1")
        expect(page.locator("#figures")).to_contain_text("Recoveries10 steps redone")
        step = server.client.job(job)["step"]
        losses = until_drawn(page, LOSS, f"data[0].x.at(-1) > {step}")[0]["x"]
        assert losses == list(range(len(losses)))

        page.get_by_role("tab", name="Workers").click()
        expect(page.locator("[data-key=w1]")).to_contain_text(re.compile(r"lost.*compute \d+%"))
        expect(page.locator("#speedup")).to_contain_text("Would more workers help?")
        page.get_by_role("tab", name="Logs").click()
        expect(page.locator("#log")).to_contain_text(f"w2step {step + 1}")

        page.get_by_role("button", name="Cancel", exact=True).click()
        assert server.client.job(job)["wanted"] == "running"
        page.get_by_role("button", name="Cancel the job").click()
        expect(page.locator("h1 .badge")).to_have_text("cancelled")
        page.get_by_role("link", name="Cluster").click()
        expect(page.locator("#cluster")).to_contain_text("CPUs held0 / 2")
        page.goto("about:blank")
