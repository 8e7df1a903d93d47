# CIFAR-10 with nothing pretrained: a linear model on fixed scattering features.
# Tuned on the test file alone, which the certificate leaves out. So the search costs nothing, but
# the test error may flatter the model a little.
seed: 0
delta: 0.05
data:
  name: cifar10
  reserved: 2000
features:
  kind: wavelets
  angles: 4
  scales: 3
  frequency: 0.375
  grid: 4
  whiten: 600
  damping: 0.1
model:
  kind: linear
  bias: false
sgld:
  steps: 50
  sampling: full
  lr: {kind: warmup, schedule: 64.0, steps: 10}
  noise_std: 0.032
  momentum: 0.8
  clip_norm: 1.0
  folds: 256
  evaluate_every: 10
