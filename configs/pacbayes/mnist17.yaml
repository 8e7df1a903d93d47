# MNIST, 1 against 7: a sign network with a random prior.
candidates: 288  # the grid in docs/pacbayes.md
data:
  name: mnist17
features:
  power: 0.5
pacbayes:
  hidden: [4]
  weight_scale: 50.0
  prior_fraction: 0.0
  steps: 2000
  decay_steps: 2000
