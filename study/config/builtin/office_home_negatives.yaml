# Silva et al. (2023): OVANet with and without three types of negatives, on Office-Home's twelve open-set pairs.
setting: open
backbone: resnet50
steps: 10000
grid:
  variant:
    OVANet: {method: ovanet}
    Original: {method: ovanet_negatives, negatives: original}
    Augmentation: {method: ovanet_negatives, negatives: augmentation}
    Generation: {method: ovanet_negatives, negatives: generation}
  pair: office_home
