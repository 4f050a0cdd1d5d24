name: letters
entrypoint: train.py
resources: {gpu: 0, cpu: 1}
params: {steps: 1500}
search:
  metric: val_loss
  goal: minimize
  method: tpe
  trials: 12
  parallel: 2
  params:
    lr: {min: 1e-4, max: 0.3, log: true}
    width: [64, 128, 256]
    context: {min: 2, max: 8}
  early_stopping: true
