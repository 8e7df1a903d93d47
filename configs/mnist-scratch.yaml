# MNIST: a CNN on centred pixels, trained by noisy steps alone.
# Chosen from the grid in docs/features.md; `candidates` is its size, and pays for the search.
seed: 0
delta: 0.05
candidates: 1264146186240
data:
  name: mnist
  reserved: 2000
features:
  kind: none
  center: true
  unit_norm: true
model:
  kind: cnn
  hidden: [16, 32]
  kernel: 5
  max_pool: [false, true]
  norm: layer
  activation: relu
  init_scale: 1.0
  bias: false
sgld:
  precondition: kfac
  steps: 100
  sampling: shuffle
  batch_size: 2048
  lr: {kind: warmup, schedule: 64.0, steps: 10}
  noise_std: 0.0625
  smoothing: 0.9
  momentum: 0.0
  clip_norm: 1.0
  folds: 128
  average_power: 3
  evaluate_every: 100
