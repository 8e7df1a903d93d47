# Fashion-MNIST: an MLP on shuffled batches of 640, which smoothing lets certify.
# Chosen from the grid in docs/features.md; `candidates` is its size, and pays for the search.
seed: 0
delta: 0.05
candidates: 1350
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
  steps: 900
  sampling: shuffle
  batch_size: 640
  lr: 16.0
  noise_std: 0.075
  smoothing: 0.95
  momentum: 0.0
  clip_norm: 1.0
  folds: 64
  evaluate_every: 100
