name: trainer-lora
kind: trainer
entrypoint: train.py --lr ${params.lr} --steps ${params.steps} --length ${params.length}
workers: 1..4  # a step has four micro-batches
pip: [transformers>=5.3, accelerate, peft]
params: {lr: 1e-3, steps: 100, length: 64}
exact: true
