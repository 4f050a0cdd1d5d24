name: hf-trainer
kind: torchrun
entrypoint: train.py --steps 100 --save-steps 25
workers: 1..4
pip: [transformers>=5, accelerate]
checkpoint: {every: 5m}  # how often the script's folder is copied to the job's artifacts
