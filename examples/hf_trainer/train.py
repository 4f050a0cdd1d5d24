"""An ordinary Hugging Face Trainer script, which knows nothing of Surefoot.

It also runs as: torchrun --nproc-per-node 2 train.py --output outputs
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--output", type=Path, default=os.environ.get("SUREFOOT_CHECKPOINT_DIR"))
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--save-steps", type=int, default=25)
parser.add_argument("--batch-size", type=int, default=12)
parser.add_argument("--length", type=int, default=64)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
ids = tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False)["input_ids"]
rows = torch.tensor(ids).unfold(0, options.length, options.length)

trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(options.model),
    TrainingArguments(
        options.output,
        max_steps=options.steps,
        # Trainer's batch is per worker, so without this a resize would change the whole batch.
        per_device_train_batch_size=options.batch_size // int(os.environ.get("WORLD_SIZE", 1)),
        save_steps=options.save_steps,
        save_total_limit=2,
        logging_steps=5,
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
    ),
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
)

# A kill can leave half a checkpoint. Trainer writes this file last.
whole = [state.parent for state in options.output.glob("checkpoint-*/trainer_state.json")]
newest = max(whole, key=lambda folder: int(folder.name.partition("-")[2]), default=None)
print(f"Starting from {newest.name if newest else options.model}")
trainer.train(resume_from_checkpoint=newest and str(newest))
trainer.save_model(options.output / "final")
