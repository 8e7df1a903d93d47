# Adult: a sign network whose prior is learned on half of the rows.
candidates: 384  # the grid in docs/pacbayes.md
data:
  name: adult
features:
  center: false
pacbayes:
  hidden: [12]
  prior_fraction: 0.5
