# Adult: a sign network with a random prior.
candidates: 288  # the grid in docs/pacbayes.md
data:
  name: adult
pacbayes:
  hidden: [10]
  input_scale: 1.5
  prior_fraction: 0.0
  steps: 2000
  decay_steps: 2000
