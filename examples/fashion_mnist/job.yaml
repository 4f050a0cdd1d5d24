name: fashion
entrypoint: train.py
workers: 1..4
params:
  data: /usr/share/datasets/fashion-mnist  # every node needs this folder
  epochs: 3
  lr: 5e-3
exact: true
