# One search with the built-in ranges for DANCE, on closed-set MNIST → SVHN.
source: mnist
target: svhn
setting: closed
method: dance
backbone: resnet18
steps: 500
search:
  trials: 30
  space: [lambda2, tau, rho, margin, lr, augment_strength, invert]
