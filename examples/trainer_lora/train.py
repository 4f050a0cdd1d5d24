"""A LoRA fine-tune of DistilGPT2 on Python's language reference, with the Hugging Face Trainer.

It knows nothing of Surefoot, and also runs as: python train.py
"""

import argparse
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--length", type=int, default=64)
options = parser.parse_args()

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
ids = tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False)["input_ids"]
rows = torch.tensor(ids).unfold(0, options.length, options.length)
samples = [{"input_ids": row, "labels": row} for row in rows]

base = AutoModelForCausalLM.from_pretrained(options.model)
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True))

trainer = Trainer(
    model,
    TrainingArguments(
        "outputs",
        max_steps=options.steps,
        learning_rate=options.lr,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=4,
        logging_steps=5,
        eval_strategy="steps",
        eval_steps=25,
        eval_on_start=True,
        save_steps=25,
        save_total_limit=2,
        load_best_model_at_end=True,
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
    ),
    train_dataset=samples[16:],
    eval_dataset=samples[:16],
)
trainer.train()
trainer.save_model("adapter")
