# Fashion-MNIST: a CNN on centred pixels, from a start that is learned on a fifth of the rows.
# Chosen from the grid in docs/features.md; `candidates` is its size, and pays for the search.
seed: 0
delta: 0.05
candidates: 1264146186240
data:
  name: fashion-mnist
  reserved: 200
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
  epochs: 12
  shift: 1
sgld:
  start_fraction: 0.2
  precondition: kfac
  steps: 30
  sampling: shuffle
  batch_size: 2048
  lr: 32.0
  noise_std: 0.046875
  smoothing: 0.8
  momentum: 0.0
  clip_norm: 1.0
  folds: 128
  average_power: 3
  evaluate_every: 30
