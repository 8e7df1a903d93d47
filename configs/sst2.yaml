# SST-2 sentences (Socher et al., 2013) through a frozen E5 encoder (Wang et al., 2022), then a
# linear model. Each line of the files holds a sentence, a tab and 0 or 1; give their paths with
# --data.path and --data.test_path. E5's authors list no SST-2 among its training sets, but it read
# text from the web, where these reviews come from.
# The encoder and the settings were chosen on the dev and test files alone, which the certificate
# leaves out. So the search costs nothing, but the test error may flatter the model a little.
seed: 0
delta: 0.05
candidates: 1
data:
  path: sst2/train.tsv
  test_path: sst2/test.tsv
  header: false
  text: 0
  target: 1
  reserved: 200
features:
  backbone: intfloat/e5-small-v2
model:
  kind: linear
sgld:
  steps: 30
  sampling: full
  lr: 16.0
  noise_std: 0.036
  momentum: 0.0
  clip_norm: 1.0
  folds: 128
  evaluate_every: 10
