"""Lightning scripts under `kind: trainer`. The reference is `python train.py`."""

import csv
import io

import pytest

from surefoot.checkpoints import catalog
from tests.support import trainers
from tests.support.trainers import (
    assert_as_plain,
    assert_same,
    calmly,
    disturbed,
    plainly,
    refusal_of,
    warnings_of,
)


@pytest.fixture(scope="module", autouse=True)
def preloaded():
    with trainers.preloading("lightning.pytorch", "pytorch_lightning"):
        yield


HEAD = """
import os, torch, torchmetrics, torch.nn.functional as F
import lightning.pytorch as L
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
L.seed_everything(1)
def data(count):
    x = torch.randn(count, 4)
    return TensorDataset(x, (x.sum(1) > 0).long())
seen = []
def define():
    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            hidden = nn.Linear(4, 8, False), nn.BatchNorm1d(8), nn.ReLU()
            self.net = nn.Sequential(*hidden, nn.Linear(8, 2))
        def loss(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])
        def training_step(self, batch, batch_idx):
            return self.loss(batch)
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
    return Model
Model = define()
settings = dict(max_epochs=3, accumulate_grad_batches=int(os.environ.get("ACCUMULATE", 3)),
                logger=False, enable_checkpointing=False, enable_model_summary=False)
loaders = [DataLoader(data(43), 4, shuffle=True)]
"""
FIT = """
model, trainer = Model(), L.Trainer(**settings)
trainer.fit(model, *loaders)
"""
SAVE = """
result = dict(weights=model.state_dict(), seen=seen, metrics=dict(trainer.callback_metrics),
              place=[trainer.global_step, trainer.current_epoch])
torch.save(result, "result.pt")
"""


def script(before="", after=""):
    return HEAD + before + FIT + after + SAVE


EVERYTHING = script(
    """
class Model(Model):
    def __init__(self):
        super().__init__()
        self.accuracy, self.auroc = torchmetrics.Accuracy("binary"), torchmetrics.AUROC("binary")
        self.losses, self.outputs, self.samples = [], [], 0
    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.accuracy(logits.argmax(1), batch[1])
        self.log("train_loss", loss, on_epoch=True)
        self.log_dict({"accuracy": self.accuracy}, on_epoch=True)
        self.losses.append(loss.detach())
        self.samples += len(batch[0])
        return {"loss": loss, "index": batch_idx}
    def on_train_epoch_end(self):
        seen.append([torch.stack(self.losses), self.samples])
        self.losses.clear()
    def validation_step(self, batch, _):
        self.auroc.update(self.net(batch[0]).softmax(1)[:, 1], batch[1])
        self.outputs.append(batch[1])
        self.log_dict({"val_loss": self.loss(batch), "auroc": self.auroc})
    test_step = validation_step
    def on_validation_epoch_end(self):
        self.log("score", -abs(self.global_step - 5.0))
        seen.append(torch.cat(self.outputs))
        self.outputs.clear()
    def configure_optimizers(self):
        opt = torch.optim.AdamW(self.parameters(), 0.05, eps=1e-3)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, "max", 0.5, patience=0)
        steps = self.trainer.estimated_stepping_batches
        linear = torch.optim.lr_scheduler.LinearLR(opt, 1, 0.5, steps)
        return [opt], [{"scheduler": plateau, "monitor": "score"},
                       {"scheduler": linear, "interval": "step"}]
class Watching(L.Callback):
    def on_train_start(self, trainer, module):
        if trainer.is_global_zero:
            self.file = open("batches.txt", "w")
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        seen.append([batch_idx, outputs["index"], outputs["loss"], batch[1]])
        module.print("batch", trainer.current_epoch, batch_idx)
        if trainer.is_global_zero:
            print(trainer.global_step, batch_idx, file=self.file, flush=True)
best = L.callbacks.ModelCheckpoint(monitor="score", mode="max", save_top_k=2, save_last=True)
settings |= dict(
    max_epochs=6, gradient_clip_val=0.5, log_every_n_steps=2, val_check_interval=0.5,
    enable_checkpointing=True,
    logger=[L.loggers.CSVLogger("logs"), L.loggers.TensorBoardLogger("tb")],
    callbacks=[Watching(), best, L.callbacks.EarlyStopping("score", mode="max", patience=3),
               L.callbacks.LearningRateMonitor("step")])
loaders.append(DataLoader(data(10), 4))
""",
    """
seen.append(os.path.relpath(best.best_model_path))
seen.append(trainer.test(ckpt_path="best", dataloaders=loaders[1]))
""",
)


def rows(text):
    table = csv.DictReader(io.StringIO(text))
    return [{name: float(value) for name, value in row.items() if value} for row in table]


def test_a_full_script_ends_as_under_plain_python_through_a_join_a_kill_and_a_resume(tmp_path):
    expected, plain = plainly(tmp_path, EVERYTHING)
    steps = expected["place"][0]
    assert 8 < steps < 24  # it stops early
    job = disturbed(tmp_path, EVERYTHING)
    assert_same(job.load("result.pt"), expected)
    assert not warnings_of(job) and list(job.metric("loss"))[:steps] == list(range(steps))
    assert job.metric("val_loss") and job.metric("accuracy_epoch")

    batches, table = (
        (plain / "batches.txt").read_text(),
        "logs/lightning_logs/version_0/metrics.csv",
    )
    assert job.artifact("batches.txt").decode() == batches
    assert sum(line.startswith("batch ") for line in job.lines()) == batches.count("\n")
    assert_same(rows(job.artifact(table).decode()), rows((plain / table).read_text()))
    files = catalog.list_artifacts(job.storage)
    saved = {str(it.relative_to(plain)) for it in plain.rglob("*.ckpt")}
    assert {name for name in files if name.endswith(".ckpt")} == saved
    boards = [name for name in files if "tfevents" in name]
    assert len(boards) >= 3 and all(it.startswith("tb/lightning_logs/version_0/") for it in boards)


def test_exact_mode_has_one_digest_with_dropout_under_the_other_import_name(tmp_path):
    dropping = script(
        """
import pytorch_lightning as L
class Model(define()):
    def loss(self, batch):
        return super().loss([F.dropout(batch[0]), batch[1]])
"""
    )
    calm, job = calmly(tmp_path, dropping, 1, exact=True), disturbed(tmp_path, dropping, exact=True)
    assert job.report.digest == calm.report.digest and job.metric("loss") == calm.metric("loss")


@pytest.mark.parametrize(
    ("before", "spec"),
    [("", {"trainer": {"devices": 2}}), ('settings |= dict(devices=2, strategy="ddp")', {})],
)
def test_devices_multiply_the_accumulation(tmp_path, before, spec):
    job = calmly(tmp_path, script(before), env={"ACCUMULATE": "2"}, **spec)
    assert_as_plain(job, tmp_path, script(), ACCUMULATE="4")


AT_ONCE = {
    "a generator, a limit and loader processes": """
order = torch.Generator().manual_seed(5)
loaders = [DataLoader(data(60), 4, shuffle=True, generator=order, num_workers=1,
                      persistent_workers=True)]
settings |= dict(limit_train_batches=10)
""",
    "batches of several sizes, and hooks for the transfer": """
loaders = [DataLoader(data(60), batch_sampler=[range(n, n + 2 + n % 5) for n in range(11)])]
class Model(Model):
    def on_before_batch_transfer(self, batch, _):
        return [batch[0].add_(1), batch[1]]
    def on_after_batch_transfer(self, batch, _):
        return [batch[0].square(), batch[1]]
""",
    "two loaders": """
loaders = [{"a": DataLoader(data(44), 4, shuffle=True), "b": DataLoader(data(22), 2, shuffle=True)}]
class Model(Model):
    def training_step(self, batch):
        return self.loss(batch["a"]) + self.loss(batch["b"])
""",
    "a stream, and skipped batches": """
rows = data(43)
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows)
loaders = [DataLoader(Stream(), 4)]
class Model(Model):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        return None if batch_idx % 4 == 1 else loss
""",
    "a shuffled stream with a state, whose epoch Lightning does not set": """
import datasets
rows = datasets.Dataset.from_list([{"x": x.tolist(), "y": int(y)} for x, y in data(43)])
loaders = [DataLoader(rows.to_iterable_dataset(4).shuffle(seed=0).with_format("torch"), 4)]
class Model(Model):
    def training_step(self, batch):
        return self.loss((batch["x"], batch["y"]))
""",
    "a shorter loader that is shuffled again within an epoch": """
loaders = [{"long": loaders[0], "short": DataLoader(data(12), 4, shuffle=True)}]
class Model(Model):
    def training_step(self, batch, batch_idx):
        return self.loss(batch["long"]) + self.loss(batch["short"])
""",
    "a meter, a global and a stored activation": """
class Meter:
    def __init__(self):
        self.sum = self.count = self.mean = 0
    def update(self, value, count):
        self.sum += value * count
        self.count += count
        self.mean = self.sum / self.count
meter, calls = Meter(), 0
class Model(Model):
    def training_step(self, batch, batch_idx):
        global calls
        calls += 1
        self.doubled = 2 * batch[0]
        meter.update((loss := self.loss([self.doubled, batch[1]])).item(), len(batch[0]))
        self.log("mean", meter.mean)
        return loss
    def on_train_epoch_end(self):
        seen.append([calls, meter.mean, self.doubled])
""",
    "a backbone that is unfrozen later": """
class Thawing(L.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])
    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)
class Model(Model):
    def configure_optimizers(self):
        return torch.optim.SGD(self.net[1:].parameters(), 0.1, momentum=0.9)
settings |= dict(callbacks=[Thawing()])
""",
    "L-BFGS in float64": """
class Model(Model):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=2)
settings |= dict(accumulate_grad_batches=1, max_epochs=1, precision="64-true")
""",
}
ONE_BY_ONE = {
    "model.weight": """
class Model(Model):
    def on_fit_start(self):
        self.weight = 1.0
    def training_step(self, batch):
        self.weight *= 0.9
        return self.weight * self.loss(batch)
""",
    "the buffer model.centre": """
class Model(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4))
    def training_step(self, batch):
        self.centre.lerp_(batch[0].mean(0), 0.3)
        return self.loss([batch[0] - self.centre, batch[1]])
""",
    "BatchNorm equally often": """
class Model(Model):
    def training_step(self, batch, batch_idx):
        return None if batch_idx % 3 == 1 else self.loss(batch)
""",
    "model.accuracy": """
class Model(Model):
    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("binary")
    def training_step(self, batch):
        self.accuracy.update(batch[0][:, 0] > 0, batch[1])
        seen.append(self.accuracy.compute())
        return self.loss(batch)
""",
    "a hook changes model.scale": """
class Model(Model):
    def on_train_batch_start(self, batch, batch_idx):
        self.scale = 1 / (1 + batch_idx)
    def training_step(self, batch):
        return self.scale * self.loss(batch)
""",
    "a hook changes the batch": """
class Model(Model):
    def on_train_batch_start(self, batch, batch_idx):
        batch[0].mul_(batch_idx)
""",
}


@pytest.mark.parametrize("case", AT_ONCE)
def test_other_kinds_of_script(tmp_path, case):
    job = disturbed(tmp_path, script(AT_ONCE[case]))
    assert_as_plain(job, tmp_path, script(AT_ONCE[case]))
    assert not warnings_of(job)


@pytest.mark.parametrize("cause", ONE_BY_ONE)
def test_batches_that_depend_on_each_other_run_one_by_one(tmp_path, cause):
    job = disturbed(tmp_path, script(ONE_BY_ONE[cause]))
    assert_as_plain(job, tmp_path, script(ONE_BY_ONE[cause]))
    assert cause in warnings_of(job)[0]


LATE = """
class Model(Model):
    scale = 1
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 4:
            self.NAME = 2
    def training_step(self, batch):
        return self.scale * self.loss(batch)
"""


def test_a_late_change_between_batches_stops_the_job_only_if_the_loss_depends_on_it(tmp_path):
    harmless = script(LATE.replace("NAME", "other"))
    assert_as_plain(calmly(tmp_path, harmless), tmp_path, harmless)
    reason = refusal_of(tmp_path, script(LATE.replace("NAME", "scale")), 2)
    assert "A hook has changed model.scale between two batches of step 1" in reason


def test_a_second_fit_resumes_from_the_first_ones_own_checkpoint(tmp_path):
    twice = script(
        "settings |= dict(max_epochs=1, enable_checkpointing=True,"
        ' logger=L.loggers.CSVLogger("."))',
        """
path = trainer.checkpoint_callback.best_model_path
settings |= dict(max_epochs=3, logger=L.loggers.CSVLogger("."))
model, trainer = Model(), L.Trainer(**settings)
trainer.fit(model, *loaders, ckpt_path=path)
seen.append(os.path.relpath(trainer.checkpoint_callback.best_model_path))
""",
    )
    job = disturbed(tmp_path, twice, stops=(5, 7, 9))
    assert_as_plain(job, tmp_path, twice)


def test_a_worker_that_gets_sigterm_leaves_and_the_job_goes_on(tmp_path):
    notice = """
class Model(Model):
    def on_train_epoch_start(self):
        if self.current_epoch and "MARKS" in os.environ and __import__("faults").once("notice"):
            os.kill(os.getpid(), 15)
"""
    job = calmly(tmp_path, script(notice))
    assert_as_plain(job, tmp_path, script(notice))
    assert len(job.events("drain")) == 1 and not job.events("worker_lost")


@pytest.mark.parametrize(
    ("before", "named"),
    [
        ('settings["strategy"] = "deepspeed_stage_2"', "the strategy deepspeed_stage_2"),
        ("Model.automatic_optimization = False", "manual optimisation"),
        ('L.__version__ = "3.0.0"', "lightning 3.0.0"),
        ('settings["reload_dataloaders_every_n_epochs"] = 1', "reload_dataloaders"),
        ('settings["callbacks"] = L.callbacks.StochasticWeightAveraging(0.1)', "StochasticWeight"),
        ("settings |= dict(devices=2, sync_batchnorm=True)", "sync_batchnorm"),
        (
            'settings["devices"] = 2\nModel.loss = lambda self, batch: self.all_gather(batch[0])',
            "all_gather",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, before, named):
    reason = refusal_of(tmp_path, script(before))
    assert named in reason and "kind: torchrun" in reason


def test_a_sharded_optimiser_changes_nothing(tmp_path):
    job = disturbed(tmp_path, EVERYTHING, shard={"level": "optimizer", "copies": 2})
    assert_as_plain(job, tmp_path, EVERYTHING)
