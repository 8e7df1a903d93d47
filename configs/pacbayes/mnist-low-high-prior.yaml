# MNIST, 0-4 against 5-9: a CNN feature map and a prior, both learned on half of the rows.
candidates: 384  # the grid in docs/pacbayes.md
data:
  name: mnist-low-high
features:
  center: false
pacbayes:
  hidden: [12]
  prior_fraction: 0.5
  extractor: [16, 32]
  extractor_epochs: 5
