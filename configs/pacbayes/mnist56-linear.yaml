# MNIST, 5 against 6: a linear classifier with a prior at zero.
candidates: 288  # the grid in docs/pacbayes.md
data:
  name: mnist56
features:
  power: 0.5
pacbayes:
  hidden: []
  prior_fraction: 0.0
  steps: 2000
  decay_steps: 2000
