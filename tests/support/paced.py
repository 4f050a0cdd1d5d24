"""A tiny job in exact mode that trains slowly until a test lets it finish."""

import functools
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

STEPS = 1000

# It updates by hand, since importing a torch optimiser doubles the cost of starting a worker.
SCRIPT = f"""
import os, subprocess, time, torch, surefoot

run = surefoot.init()
x = torch.randn(64, 4)
data = torch.utils.data.TensorDataset(x, x.sin().sum(1, keepdim=True))
model = torch.nn.Linear(4, 1)
run.track(model=model)
if run.params.get("child"):
    subprocess.Popen(["sleep", "600"])

def loss_fn(batch):
    # Here, so that a second worker makes the job faster and the scheduler lets it keep one.
    if os.path.exists(os.environ.get("BRAKE", "")):
        time.sleep(0.2)
    return (model(batch[0]) - batch[1]).square().mean()

for step in run.steps(data, batch_size=4, micro_batch_size=2, max_steps={STEPS}):
    model.zero_grad()
    loss = step.backward(loss_fn)
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.001 * weight.grad
    step.log(loss=loss)
    if run.is_leader:
        print("step", step.index)
        if path := os.environ.get("STEP_TIMES"):
            with open(path, "a") as times:
                print(time.time(), file=times)
if run.is_leader:
    (run.output_dir / "done.txt").write_text("done")
"""

SPEC = {"entrypoint": "train.py", "exact": True, "resources": {"cpu": 1, "gpu": 0}}


@functools.cache
def undisturbed_digest():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        Path(folder, "job.yaml").write_text(yaml.safe_dump(SPEC))
        command = [sys.executable, "-m", "surefoot_api.cli", "run", "job.yaml"]
        ran = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return re.findall(r"\b[0-9a-f]{64}\b", ran.stdout + ran.stderr)[-1]


class PacedJob:
    """`server` may be replaced by another on the same database."""

    def __init__(self, server, folder, name="paced", **spec):
        self.server = server
        self._brake = folder / f"{name}.brake"
        self._brake.touch()
        (folder / "train.py").write_text(SCRIPT)
        # A busy test machine must not look like a frozen worker.
        own = {"name": name, "env": {"BRAKE": str(self._brake)}, "heartbeat_timeout": 60}
        self.id = server.client.submit({**SPEC, **own, **spec}, folder / "train.py")["id"]

    def now(self):
        return self.server.client.job(self.id)

    def until(self, condition):
        return self.server.until(self.id, condition)

    def until_state(self, state):
        return self.until(lambda job: job["state"] == state)

    def trains(self, workers=1, attempt=None):
        """The job, once it has finished a few more steps on this many workers."""

        def training(job):
            states = [worker["state"] for worker in job["workers"]]
            return states == ["training"] * workers and attempt in (None, job["attempt"])

        step = self.until(lambda job: job["state"] == "running" and training(job))["step"]
        return self.until(lambda job: job["step"] >= step + 2 and training(job))

    def events(self, kind=None):
        return [e for e in self.server.client.events(self.id) if kind in (None, e["kind"])]

    def steps_printed(self):
        lines = (line["text"] for line in self.server.client.logs(self.id))
        return [int(line.split()[1]) for line in lines if line.startswith("step ")]

    def release(self):
        self._brake.unlink(missing_ok=True)

    def finish(self):
        """It ends with the weights of an undisturbed run, and a loss for every step."""
        self.release()
        job = self.until_state("succeeded")
        assert (job["step"], job["digest"], job["workers"]) == (STEPS, undisturbed_digest(), [])
        assert self.server.client.metrics(self.id, "loss")["loss"]["step"] == list(range(STEPS))
        return job

    def printed_each_step_once(self):
        """No step was done twice, and no line of its log is missing or doubled."""
        return self.steps_printed() == list(range(STEPS))
