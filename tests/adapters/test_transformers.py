"""Hugging Face Trainer scripts under `kind: trainer`. The reference is `python train.py`."""

import json

import pytest
import torch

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
    models = [f"transformers.models.{it}.modeling_{it}" for it in ("llama", "bert", "t5")]
    with trainers.preloading("transformers.trainer_seq2seq", *models, "trl.trainer.sft_trainer"):
        yield


HEAD = """
import os, torch, transformers as t
from torch import nn
t.set_seed(1)
small = dict(vocab_size=16, hidden_size=8, intermediate_size=16, num_hidden_layers=1,
             num_attention_heads=2)
def rows(count):
    ids = [torch.randint(2, 16, (int(torch.randint(3, 9, ())),)) for _ in range(count)]
    return [{"input_ids": it} for it in ids]
def pad(samples):
    ids = nn.utils.rnn.pad_sequence([it["input_ids"] for it in samples], batch_first=True)
    return dict(input_ids=ids, attention_mask=(ids > 0).long(), labels=ids.where(ids > 0, -100))
model = t.LlamaForCausalLM(t.LlamaConfig(**small))
settings = dict(
    output_dir="out", per_device_train_batch_size=2, num_train_epochs=3, learning_rate=0.02,
    gradient_accumulation_steps=int(os.environ.get("ACCUMULATE", 3)), adam_epsilon=1e-3,
    warmup_steps=2, max_grad_norm=0.5, logging_steps=3, save_strategy="no", use_cpu=True)
parts = dict(train_dataset=rows(21), data_collator=pad)
Trainer, Arguments, seen, resume = t.Trainer, t.TrainingArguments, [], None
"""
TRAIN = """
trainer = Trainer(model=model, args=Arguments(**settings), **parts)
output = trainer.train(resume_from_checkpoint=resume)
"""
SAVE = """
timed = ("runtime", "second", "time")
history = [{k: v for k, v in it.items() if not k.endswith(timed)}
           for it in trainer.state.log_history]
result = dict(weights=trainer.model.state_dict(), history=history, seen=seen,
              output=list(output[:2]))
torch.save(result, "result.pt")
"""


def script(before="", after=""):
    return HEAD + before + TRAIN + after + SAVE


EVERYTHING = script(
    """
class Watching(t.TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        self.steps = 0
        if state.is_world_process_zero:
            self.log = open("steps.txt", "w")
    def on_step_end(self, args, state, control, **_):
        self.steps += 1
        seen.append([self.steps, state.global_step, state.epoch])
        print("step", state.global_step)
        if state.is_world_process_zero:
            print(state.global_step, file=self.log, flush=True)
    def on_epoch_end(self, args, state, control, **_):
        with open("epochs.txt", "a") as epochs:
            print(state.epoch, file=epochs)
def metrics(prediction):
    return {"rows": len(prediction.predictions), "score": -abs(trainer.state.global_step - 4.0),
            "sum": float(prediction.predictions.sum())}
settings |= dict(
    eval_strategy="steps", eval_steps=2, save_strategy="steps", save_steps=2, save_total_limit=2,
    load_best_model_at_end=True, metric_for_best_model="score", report_to="tensorboard",
    include_num_input_tokens_seen="non_padding", per_device_eval_batch_size=3)
parts |= dict(
    eval_dataset=rows(7), compute_metrics=metrics,
    preprocess_logits_for_metrics=lambda logits, _: logits.logsumexp(-1).mean(1),
    callbacks=[Watching(), t.EarlyStoppingCallback(3)])
""",
    """
trainer.save_model("final")
seen.append(trainer.evaluate()["eval_loss"])
seen.append(t.LlamaForCausalLM.from_pretrained("final").lm_head.weight.detach())
""",
)


def test_a_full_script_ends_as_under_plain_python_through_a_join_a_kill_and_a_resume(tmp_path):
    expected, plain = plainly(tmp_path, EVERYTHING)
    assert expected["output"][0] == 10  # of 12, as it stops early
    job = disturbed(tmp_path, EVERYTHING)
    assert_same(job.load("result.pt"), expected)
    assert not warnings_of(job) and job.report.step == 10

    for name in ("steps.txt", "epochs.txt"):
        assert job.artifact(name).decode() == (plain / name).read_text()
    files = catalog.list_artifacts(job.storage)
    saved = {str(it.relative_to(plain)) for it in plain.glob("out/checkpoint-*/*")}
    assert {name for name in files if name.startswith("out/checkpoint-")} == saved
    state = json.loads(job.artifact("out/checkpoint-10/trainer_state.json"))
    assert state["best_model_checkpoint"] == "out/checkpoint-4"
    assert [it for it in job.lines() if it.startswith("step ")] == [
        f"step {n + 1}" for n in range(10)
    ]
    assert list(job.metric("loss")) == list(range(10)) and job.metric("eval_rows")[1] == 7
    boards = [name for name in files if "tfevents" in name]
    assert len(boards) >= 3 and len({name.rpartition("/")[0] for name in boards}) == 1


def test_exact_mode_has_one_digest_with_dropout(tmp_path):
    dropping = script("model = t.LlamaForCausalLM(t.LlamaConfig(**small, attention_dropout=0.3))")
    calm, job = calmly(tmp_path, dropping, 1, exact=True), disturbed(tmp_path, dropping, exact=True)
    assert job.report.digest == calm.report.digest and job.metric("loss") == calm.metric("loss")


def test_devices_multiply_the_accumulation(tmp_path):
    # Older versions also have Accelerate divide by the script's own count.
    undivided = "trainer.accelerator.gradient_accumulation_steps = 1\noutput ="
    text = script().replace("output =", undivided)
    job = calmly(tmp_path, text, trainer={"devices": 2}, env={"ACCUMULATE": "2"})
    assert_as_plain(job, tmp_path, text, ACCUMULATE="4")


CASES = {
    "classifier, with a mean for each micro-batch": """
config = t.BertConfig(**small, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
model = t.BertForSequenceClassification(config)
parts["data_collator"] = lambda samples: (b := pad(samples)) | {"labels": b["input_ids"][:, 0] % 2}
settings |= dict(train_sampling_strategy="group_by_length", dataloader_num_workers=1)
""",
    "seq2seq": """
config = t.T5Config(vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2,
                    dropout_rate=0, decoder_start_token_id=0)
model = t.T5ForConditionalGeneration(config)
Trainer, Arguments = t.Seq2SeqTrainer, t.Seq2SeqTrainingArguments
settings |= dict(predict_with_generate=True, generation_max_length=4, eval_strategy="epoch",
                 lr_scheduler_type="reduce_lr_on_plateau", metric_for_best_model="loss",
                 lr_scheduler_kwargs={"patience": 0, "threshold": 0.5})
parts |= dict(eval_dataset=rows(4), compute_metrics=lambda it: {"sum": int(it.predictions.sum())})
""",
    "TRL with LoRA": """
import datasets, peft, tokenizers, trl
words = tokenizers.models.WordLevel({str(n): n for n in range(16)}, "0")
tokenizer = t.PreTrainedTokenizerFast(
    tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="1")
data = datasets.Dataset.from_list([{"input_ids": it["input_ids"].tolist()} for it in rows(21)])
Trainer, Arguments = trl.SFTTrainer, trl.SFTConfig
settings |= dict(bf16=False)
parts = dict(train_dataset=data, processing_class=tokenizer, peft_config=peft.LoraConfig(r=2))
""",
    "a stream": """
data = parts["train_dataset"]
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (data[index] for index in torch.randperm(len(data)))
parts["train_dataset"] = Stream()
settings |= dict(max_steps=10, accelerator_config={"dispatch_batches": False})
""",
    "a stream with a state": """
import datasets
data = datasets.Dataset.from_list([{"input_ids": it["input_ids"].tolist()} for it in rows(21)])
parts["train_dataset"] = data.to_iterable_dataset().with_format("torch")
settings |= dict(max_steps=10, accelerator_config={"dispatch_batches": False})
""",
    "a subclass that keeps records": """
class Trainer(t.Trainer):
    total = 0.0
    def __init__(self, **keywords):
        super().__init__(**keywords)
        self.total, self.last = 0.0, None
    def training_step(self, model, inputs, num_items_in_batch=None):
        output = model(**inputs)
        self.accelerator.backward(output.loss / 3)
        self.accelerator.backward(model(**inputs).logits.square().mean())
        self.total += output.loss.item()
        seen.append([inputs["input_ids"].tolist(), self.total])
        self.log({"own": output.loss.item()})
        return output.loss.detach()
""",
}


@pytest.mark.parametrize("case", CASES)
def test_other_kinds_of_script(tmp_path, case):
    job = disturbed(tmp_path, script(CASES[case]))
    assert_as_plain(job, tmp_path, script(CASES[case]))
    assert not warnings_of(job)


def test_a_worker_joins_a_stream_in_the_middle_of_a_later_epoch(tmp_path):
    shuffled = CASES["a stream with a state"].replace(".with_f", ".shuffle(seed=0).with_f")
    text = script(shuffled).replace(SAVE, TRAIN + SAVE)  # the second trainer's epochs begin at 0
    job = disturbed(tmp_path, text, stops=(5, 7, 15))
    assert_as_plain(job, tmp_path, text)


def test_a_second_trainer_resumes_from_the_first_ones_own_checkpoint(tmp_path):
    twice = script(
        'settings |= dict(output_dir=os.environ["SUREFOOT_CHECKPOINT_DIR"], save_strategy="steps",'
        " save_steps=5)\n"
        'resume = t.trainer_utils.get_last_checkpoint(settings["output_dir"])',
        'resume = settings["output_dir"] + "/checkpoint-5"\nseen.append(list(output[:2]))' + TRAIN,
    )
    job = disturbed(tmp_path, twice, stops=(7, 14, 16))
    assert_as_plain(job, tmp_path, twice, SUREFOOT_CHECKPOINT_DIR=".")
    assert job.report.step == 19 and job.artifact("checkpoint-10/config.json")


@pytest.mark.parametrize(
    ("before", "named"),
    [
        ('settings["deepspeed"] = "zero3.json"', "cannot run DeepSpeed"),
        ('settings["fsdp"] = "full_shard"', "cannot run FSDP"),
        ('settings["optim"] = "adalomo"', "steps within the backward pass"),
        ('import sys; sys.modules["transformers"].__version__ = "6.0.0"', "transformers 6.0.0"),
        ("raise SystemExit", "made no transformers.Trainer"),
        (
            """
class Trainer(t.Trainer):
    def training_step(self, *arguments):
        loss = super().training_step(*arguments)
        self.model.lm_head.weight.grad.mul_(2)
        return loss
""",
            "uses gradients after its backward pass",
        ),
        (
            """
class Trainer(t.Trainer):
    def training_step(self, model, inputs, _):
        (loss := model(**inputs).loss).backward()
        return loss.detach()
""",
            "does not call self.accelerator.backward",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, before, named):
    reason = refusal_of(tmp_path, script(before))
    assert named in reason and "kind: torchrun" in reason


def test_a_sharded_optimiser_changes_nothing_and_is_saved_whole(tmp_path):
    text = script("settings |= dict(save_strategy='steps', save_steps=6)")
    (expected, plain), saved = plainly(tmp_path, text), "out/checkpoint-6/optimizer.pt"
    job = disturbed(tmp_path, text, shard="optimizer")
    assert_same(job.load("result.pt"), expected)
    assert_same(job.load(saved), torch.load(plain / saved))
    with trainers.job_of(tmp_path, text, 3, shard={"level": "optimizer", "copies": 1}) as job:
        job.succeed()
    assert_same(job.load(saved), torch.load(plain / saved))
