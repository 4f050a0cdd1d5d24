name: lightning-lora
kind: trainer
entrypoint: train.py --lr ${params.lr} --steps ${params.steps} --length ${params.length}
workers: 1..4  # a step has four micro-batches
pip: [lightning>=2.4, transformers>=5.3, peft]
params: {lr: 1e-3, steps: 100, length: 64}
exact: true
