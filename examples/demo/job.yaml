name: demo
entrypoint: train.py
workers: 1
resources: {gpu: 0, cpu: 1}
params: {steps: 1200, lr: 1e-2}
exact: true
