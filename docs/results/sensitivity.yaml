# Sensitivity around tuned.yaml, which is the exported best trial of a `dance` search.
extends: tuned.yaml
sensitivity:
  lambda2: [0.02, 0.6]
  lr: [0.01, 0.03]
  invert: [0]
  steps: [1500]
report: {part: test}
