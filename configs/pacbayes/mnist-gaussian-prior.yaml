# MNIST, ten classes: Gaussian weights in a CNN on pixels, with a prior learned on part of the rows.
candidates: 32  # the grid in docs/pacbayes.md
data:
  name: mnist
  reserved: 200
features:
  center: false
model:
  kind: cnn
  hidden: [16, 32]
  epochs: 5
  shift: 1
pacbayes:
  network: model
  prior_fraction: 0.5
  prior_scale: 0.03
  steps: 50
  decay_steps: 50
  draws: 6
  evaluate_every: 50
