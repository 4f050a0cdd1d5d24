name: finetune
entrypoint: train.py
workers: 1..4
pip: [transformers>=5]
params: {model: distilbert/distilgpt2, steps: 100, batch_size: 8, lr: 5e-5}
checkpoint: {every: 5m, keep: 2}  # each is 1 GB
exact: true
