# OVANet without negatives and with each of the three types, on open-set MNIST → USPS.
source: mnist
target: usps
setting: open
backbone: small
steps: 1000
gan_steps: 1000
grid:
  variant:
    OVANet: {method: ovanet}
    Original: {method: ovanet_negatives, negatives: original}
    Augmentation: {method: ovanet_negatives, negatives: augmentation}
    Generation: {method: ovanet_negatives, negatives: generation}
