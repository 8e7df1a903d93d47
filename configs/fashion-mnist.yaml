# Fashion-MNIST: a linear model on fixed scattering features.
# Chosen from the grid in docs/features.md; `candidates` is its size, and pays for the search.
seed: 0
delta: 0.05
candidates: 59719680000
data:
  name: fashion-mnist
  reserved: 2000
features:
  power: 0.5
  align: false
  kind: wavelets
  angles: 4
  scales: 3
  frequency: 0.375
  grid: 9
  standardize: false
  center: true
  whiten: 400
  damping: 0.3
  unit_norm: true
model:
  kind: linear
  bias: false
sgld:
  steps: 60
  sampling: full
  lr: {kind: warmup, schedule: 128.0, steps: 10}
  noise_std: 0.0256
  momentum: 0.8
  weight_decay: 0.0
  clip_norm: 0.5
  folds: 256
  average_power: 3
  evaluate_every: 20
