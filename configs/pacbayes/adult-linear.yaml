# Adult: a linear classifier with a prior at zero.
candidates: 288  # the grid in docs/pacbayes.md
data:
  name: adult
pacbayes:
  hidden: []
  input_scale: 1.5
  prior_fraction: 0.0
  steps: 2000
  decay_steps: 2000
