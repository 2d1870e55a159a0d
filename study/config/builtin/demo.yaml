# An open-set search and a sensitivity analysis for two methods. It takes about a minute, with no download or GPU.
source: fonts
target: handwriting
setting: open
backbone: small
steps: 50
grid:
  method: [dance, dance_contrastive]
search:
  trials: 16
  space: [lambda1, lambda2, tau, lr]
sensitivity:
  lambda1: [0.01, 0.1, 1]
  tau: [0.02, 0.1, 0.5]
  batch_size: [18, 36, 72]
