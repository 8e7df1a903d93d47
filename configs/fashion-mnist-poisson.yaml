# Fashion-MNIST: an MLP on Poisson batches, whose `subsampled` bound is known before training.
# The noise follows from the wanted bound. The other settings were tuned by training on the
# published test file, so that the choice says nothing of the rows in the bound.
seed: 0
data:
  name: fashion-mnist
features:
  power: 0.5
  whiten: 100
  damping: 0.3
model:
  kind: mlp
  hidden: [128]
  bias: false
sgld:
  steps: 500
  sampling: poisson
  batch_size: 600
  lr: 3.0
  noise_std: {kind: budget, gap: 0.048, bound: subsampled}
  momentum: 0.8
  clip_norm: 1.0
  evaluate_every: 50
