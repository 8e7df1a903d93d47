# The MNIST MLP of Haghifam et al. (2020): plain Langevin dynamics, without clipping.
# Run it from the repository's root. experiments/haghifam.py draws its curves.
seed: 0
data:
  name: mnist
  train_size: 20000
features:
  center: false
  unit_norm: false
model:
  factory: experiments.haghifam_network:build
sgld:
  steps: 900
  sampling: full
  lr: {kind: staircase, start: 0.06, decay: 0.95, every: 50}
  # In the k-th stretch of 50 steps, from k = 0, the variance is 1e-8 + (3e-6 - 1e-8) exp(-k/2).
  noise_std:
    kind: piecewise
    boundaries: [50, 100, 150, 200, 250, 300, 350, 400, 450, 500, 550, 600, 650, 700, 750, 800, 850]
    values: [
      0.001732, 0.00135, 0.001054, 0.0008229, 0.0006439, 0.0005054,
      0.0003986, 0.0003167, 0.0002545, 0.0002079, 0.0001736, 0.0001491,
      0.000132, 0.0001204, 0.0001128, 0.000108, 0.0001049, 0.000103,
    ]
  momentum: 0.0
  clip_norm: null
  average_power: null
  partners: 1000
  # The figure needs neither a tight certificate nor the leave-one-out estimate.
  folds: 2
  leave_one_out: false
  evaluate_every: 50
