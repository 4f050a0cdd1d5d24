name: hf-trainer
kind: torchrun
entrypoint: train.py --steps 100 --save-steps 25
workers: 1..4
pip: [transformers>=5.2, accelerate]  # older ones resume with the old batch per rank
checkpoint: {every: 5m}  # how often the script's folder is copied to the job's artifacts
