name: sharded
entrypoint: train.py
workers: 5..8
resources: {gpu: 0, cpu: 0.25}
memory_limit: 1GiB  # without the next line, the job runs out of memory
shard: full
params: {steps: 200}
