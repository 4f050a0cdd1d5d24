"""One real server: a function from IPython, its media and stacks in a browser, and two verbs."""

import re
import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from playwright.sync_api import expect

from surefoot.client import ApiError
from surefoot_dashboard.sign_in_url import sign_in_link
from surefoot_harness.server import Server
from surefoot_harness.waiting import until
from tests.support.verbs import as_json, cli

pytestmark = pytest.mark.ray

CELL = """
import time, torch, surefoot
from helper import WIDTH, pace

class Net(torch.nn.Linear):
    pass

def train():
    run = surefoot.init()
    model = Net(WIDTH, 1)
    opt = torch.optim.SGD(model.parameters(), run.params["lr"])
    run.track(model=model, opt=opt)
    for step in run.steps(torch.randn(8, WIDTH), batch_size=4, micro_batch_size=2, epochs=9999):
        opt.zero_grad()
        step.log(loss=step.backward(lambda x: model(x).square().mean()))
        opt.step()
        if step.index < 3:
            step.log(said=f"<b>{step.index}</b>", seen=surefoot.Image(torch.rand(5, 7)),
                     weights=surefoot.Histogram(model.weight))
        pace()

job = client.submit(train, params={"lr": 0.1}, heartbeat_timeout=60, name="<i>")
job
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server") / "home", "--cpus", 2, "--gpus", 0) as started:
        yield started


def test_a_function_trains_and_can_be_looked_into(server, page, tmp_path, monkeypatch):
    (tmp_path / "helper.py").write_text("import time\nWIDTH = 3\ndef pace(): time.sleep(0.05)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("SUREFOOT_HOME", str(server.home))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it
    shell, shown = InteractiveShell.instance(user_ns={"client": server.client}), []
    shell.display_pub.publish = lambda data, **_: shown.append(data["text/html"])
    try:
        shell.run_cell(CELL).raise_error()
        job = shell.user_ns["job"]["id"]
        server.until(job, lambda it: it["step"] > 3)
        until(lambda: "<polyline" in shown[-1] and "&lt;i&gt; is running, at step" in shown[-1])

        assert "in train\n" in cli("stack", job).stdout
        assert list(as_json("profile", job, "--steps", 2).values()) == [
            it["path"] for it in server.client.artifacts(job)
        ]

        page.goto(sign_in_link(server.url, server.client.token))
        page.get_by_role("link", name="<i>").click()
        page.get_by_role("button", name="Stacks").click()
        expect(page.locator("#stacks")).to_contain_text(re.compile(r"Worker w1.*in train", re.S))
        page.get_by_role("tab", name="Media").click()
        expect(page.locator(".media pre")).to_have_text("<b>2</b>")
        page.get_by_label("Step of said").fill("1")
        expect(page.locator(".media pre")).to_have_text("<b>1</b>")
        expect(page.get_by_alt_text("seen at step 2")).to_have_js_property("naturalWidth", 7)
        expect(page.locator(".histogram > span")).to_have_count(64)
        page.goto("about:blank")

        server.client.cancel(job)
        until(lambda: "is cancelled" in shown[-1])
    finally:
        InteractiveShell.clear_instance()
    assert "has no worker to take a stack of" in cli("stack", job, code=1).stderr


def test_workers_per_node_reaches_the_ranks_and_bounds_a_resize(server, tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, time; print('local', os.environ['LOCAL_WORLD_SIZE']); time.sleep(600)"
    )
    spec = {"entrypoint": "train.py", "kind": "torchrun", "resources": {"cpu": 0.5}}
    job = server.client.submit(spec | {"workers": "2..4", "workers_per_node": 2}, tmp_path)
    found = server.until(job, lambda _: len(list(server.client.logs(job, search="local 2"))) == 2)
    assert len(found["workers"]) == 2  # though the one node has room for four
    with pytest.raises(ApiError, match="workers must be multiples of that"):
        server.client.scale(job, 3)
    server.client.cancel(job)
