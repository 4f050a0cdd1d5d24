"""Fine-tunes DistilGPT2 on the paragraphs of Python's language reference."""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import surefoot

run = surefoot.init()
name = run.params.get("model", "distilbert/distilgpt2")
tokenizer = AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.eos_token
# Its output layer is its embedding. The two stay one tensor through checkpoints and joins.
model = AutoModelForCausalLM.from_pretrained(name).to(run.device).train()
opt = torch.optim.AdamW(model.parameters(), lr=run.params.get("lr", 5e-5))
run.track(model=model, opt=opt)

paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
paragraphs = list(dict.fromkeys(paragraph for paragraph in paragraphs if len(paragraph) > 40))
held_out = run.params.get("held_out", 64)
test_set, train_set = paragraphs[:held_out], paragraphs[held_out:]


def pad(texts):
    length = run.params.get("max_length", 96)
    return tokenizer(texts, padding=True, truncation=True, max_length=length, return_tensors="pt")


def loss_fn(batch):
    real = batch["attention_mask"][:, 1:].bool()
    logits = model(**batch).logits[:, :-1]
    # Micro-batches hold different numbers of tokens. Surefoot has each token count alike.
    return {"loss": F.cross_entropy(logits[real], batch["input_ids"][:, 1:][real])}


batching = {"micro_batch_size": 2, "collate_fn": pad}
run.log(test_loss=run.evaluate(test_set, loss_fn, **batching)["loss"])

batch_size, length = run.params.get("batch_size", 8), run.params.get("steps", 100)
for step in run.steps(train_set, batch_size=batch_size, max_steps=length, **batching):
    opt.zero_grad()
    loss = step.backward(loss_fn)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    step.log(loss=loss)

run.log(test_loss=run.evaluate(test_set, loss_fn, **batching)["loss"])
if run.is_leader:
    model.save_pretrained(run.output_dir)
    tokenizer.save_pretrained(run.output_dir)
