# MNIST, ten classes: Gaussian weights in an MLP on pixels, with a random prior.
candidates: 32  # the grid in docs/pacbayes.md
data:
  name: mnist
  reserved: 200
features:
  power: 0.5
model:
  kind: mlp
  hidden: [100]
pacbayes:
  network: model
  prior_fraction: 0
  steps: 1000
  decay_steps: 1000
  lr: 0.2
  draws: 10
  evaluate_every: 250
