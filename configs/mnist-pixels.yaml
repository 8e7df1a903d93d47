# MNIST: a CNN trained end to end on centred pixels.
# Picked from the lattice in docs/features.md; `candidates` is its size, and pays for the search.
seed: 0
delta: 0.05
candidates: 85996339200
data:
  name: mnist
  reserved: 200
features:
  kind: none
  center: true
  unit_norm: true
model:
  kind: cnn
  hidden: [8, 16]
  kernel: 7
  max_pool: [false, true]
  norm: layer
  activation: relu
  init_scale: 0.5
  bias: false
sgld:
  steps: 32
  sampling: full
  lr: {kind: warmup, schedule: 64.0, steps: 10}
  noise_std: 0.032
  momentum: 0.8
  weight_decay: 0.0
  clip_norm: 1.0
  folds: 256
  average_power: 3
  evaluate_every: 8
