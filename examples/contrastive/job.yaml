name: contrastive
entrypoint: train.py
workers: 1..4
params: {steps: 200, batch_size: 256, lr: 3e-3}
exact: true
