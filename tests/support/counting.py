"""A script that counts, in a buffer, how often each sample has reached the job's model."""

from tests.support.cases import join, script

MODEL = """
import pathlib, signal, time
marks = pathlib.Path(os.environ.get("MARKS", ""))
x = torch.randn(40, 4)
data = TensorDataset(x, x.sum(1, keepdim=True).sin(), torch.arange(40))

class Model(nn.Sequential):
    def forward(self, batch):
        if self.training:
            self.seen += torch.bincount(batch[2], minlength=40)
        return F.mse_loss(super().forward(batch[0]), batch[1])

model = Model(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model.register_buffer("seen", torch.zeros(40, dtype=torch.int64))
opt = torch.optim.SGD(model.parameters(), lr=0.05)
schedule = torch.optim.lr_scheduler.LinearLR(opt, 1, 0.1, 60)
score = lambda: run.evaluate(data, lambda b: {"s": model(b)}, micro_batch_size=5)["s"]
run.track(model=model, opt=opt, schedule=schedule)
run.merge(model, seen="sum")
result = lambda: dict(model.state_dict(), scheduled=schedule.last_epoch)
"""
LOOP = """
for step in run.steps(data, batch_size=4, micro_batch_size=2, epochs=6):
    opt.zero_grad()
    step.log(loss=step.backward(model))
    opt.step()
    schedule.step()
"""


def counting(before="", in_step="", after=""):
    """Of 60 steps."""
    return script(MODEL, before, join(LOOP) + f"    {in_step}", after)


def assert_counted_once(job, epochs=6):
    result = job.load()
    assert result["seen"].tolist() == [epochs] * 40, f"{result['seen']}\n{job.story()}"
    assert job.report.step == result["scheduled"] == 10 * epochs
