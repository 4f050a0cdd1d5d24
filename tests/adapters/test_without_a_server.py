"""`surefoot run` and `verify`, where a framework is patched as the script imports it."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SCRIPTS = {
    "transformers": """
import sys, torch, transformers as t
t.set_seed(0)
config = t.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2)
data = [{"input_ids": it, "labels": it} for it in torch.randint(16, (48, 5))]
arguments = t.TrainingArguments("out", per_device_train_batch_size=2, num_train_epochs=2,
    gradient_accumulation_steps=3, learning_rate=float(sys.argv[1]),
    use_cpu=True, save_strategy="no")
t.Trainer(t.GPT2LMHeadModel(config), arguments, train_dataset=data).train()
""",
    "lightning": """
import sys, torch, lightning as L
L.seed_everything(0)
class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
    def training_step(self, batch):
        self.log("own", loss := self.net(batch).square().mean())
        return loss
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), float(sys.argv[1]))
data = torch.utils.data.DataLoader(torch.randn(48, 4), 2, shuffle=True)
L.Trainer(max_epochs=2, accumulate_grad_batches=3, accelerator="cpu").fit(Model(), data)
""",
}


def surefoot(folder, name, verb):
    (folder / "train.py").write_text(SCRIPTS[name])
    spec = "kind: trainer\nentrypoint: train.py ${params.lr}\nparams: {lr: 0.01}\nexact: true"
    (folder / "job.yaml").write_text(f"{spec}\nresources: {{gpu: 0}}")
    command = [sys.executable, "-m", "surefoot_api.cli", verb, "job.yaml"]
    ran = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


@pytest.mark.parametrize("name", SCRIPTS)
def test_run_ends_with_a_digest(tmp_path, name):
    assert surefoot(tmp_path, name, "run").splitlines()[-1].startswith("digest ")


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", SCRIPTS)
def test_verify_passes(tmp_path, name):
    print(surefoot(tmp_path, name, "verify"))
