# Tune DANCE with and without the contrastive loss on MNIST → SVHN, then vary λ1, λ2, τ, ρ, m and the batch size.
source: mnist
target: svhn
setting: open
backbone: resnet50
steps: 10000
grid:
  method: [dance, dance_contrastive]
search:
  trials: 30
  space: [lambda1, lambda2, tau, rho, margin, batch_size]
sensitivity: [lambda1, lambda2, tau, rho, margin, batch_size]
