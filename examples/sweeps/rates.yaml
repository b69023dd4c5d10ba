# Three learning rates, three seeds each:  rankshift sweep examples/sweeps/rates.yaml
base: examples/gsm8k.yaml
output: runs/rates
grid:
  train.learning_rate: [1e-6, 3e-6, 1e-5]
  seed: [0, 1, 2]
max_parallel: 4
