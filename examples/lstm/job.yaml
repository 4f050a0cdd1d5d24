name: lstm
entrypoint: train.py
workers: 1..4
params: {epochs: 3, width: 128, lr: 5e-3}
exact: true
