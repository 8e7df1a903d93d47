# Fashion-MNIST: a CNN trained end to end on centred pixels.
# Picked from the lattice in docs/features.md; `candidates` is its size, and pays for the search.
seed: 0
delta: 0.05
candidates: 85996339200
data:
  name: fashion-mnist
  reserved: 200
features:
  kind: none
  center: true
  unit_norm: true
model:
  kind: cnn
  hidden: [16]
  kernel: 7
  max_pool: [false]
  norm: channel
  activation: relu
  init_scale: 2.0
  bias: false
sgld:
  steps: 40
  sampling: full
  lr: {kind: warmup, schedule: 128.0, steps: 10}
  noise_std: 0.032
  momentum: 0.8
  weight_decay: 0.0
  clip_norm: 0.5
  folds: 256
  average_power: 3
  evaluate_every: 10
