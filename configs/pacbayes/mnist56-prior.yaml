# MNIST, 5 against 6: a CNN feature map and a prior, both learned on half of the rows.
candidates: 384  # the grid in docs/pacbayes.md
data:
  name: mnist56
features:
  center: false
pacbayes:
  hidden: [12]
  prior_fraction: 0.5
  extractor: [16, 32, 64]
  extractor_epochs: 20
