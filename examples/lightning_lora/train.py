"""A LoRA fine-tune of DistilGPT2 on Python's language reference, with Lightning.

It knows nothing of Surefoot, and also runs as: python train.py
"""

import argparse
from pydoc_data.topics import topics

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--length", type=int, default=64)
parser.add_argument("--devices", type=int, default=1)
options = parser.parse_args()


class LanguageModel(L.LightningModule):
    def __init__(self, name, lr):
        super().__init__()
        self.save_hyperparameters()
        lora = LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True)
        self.model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), lora).train()

    def training_step(self, ids):
        loss = self.model(input_ids=ids, labels=ids).loss
        self.log("train_loss", loss)
        return loss

    def validation_step(self, ids):
        self.log("val_loss", self.model(input_ids=ids, labels=ids).loss, sync_dist=True)

    def configure_optimizers(self):
        trained = [it for it in self.parameters() if it.requires_grad]
        return torch.optim.AdamW(trained, lr=self.hparams.lr)


L.seed_everything(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
ids = tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False)["input_ids"]
rows = torch.tensor(ids).unfold(0, options.length, options.length)
training, validation = DataLoader(rows[16:], 2, shuffle=True), DataLoader(rows[:16], 8)

module = LanguageModel(options.model, options.lr)
trainer = L.Trainer(
    devices=options.devices,
    max_steps=options.steps,
    accumulate_grad_batches=4,
    gradient_clip_val=1.0,
    log_every_n_steps=5,
    val_check_interval=100,
    callbacks=[EarlyStopping("val_loss"), ModelCheckpoint(monitor="val_loss")],
)
trainer.fit(module, training, validation)
trainer.validate(module, validation)
if trainer.is_global_zero:
    module.model.save_pretrained("adapter")
