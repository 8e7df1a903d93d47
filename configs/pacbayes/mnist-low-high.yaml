# MNIST, 0-4 against 5-9: a sign network with a random prior.
candidates: 288  # the grid in docs/pacbayes.md
data:
  name: mnist-low-high
features:
  power: 0.5
  center: false
pacbayes:
  hidden: [10]
  prior_fraction: 0.0
  steps: 6000
  decay_steps: 6000
  warmup_steps: 1500
  lr: 0.3
