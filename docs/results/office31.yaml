# OVANet with and without `original` negatives on Office-31's six open-set pairs, with a frozen ResNet-50.
setting: open
backbone: resnet50
freeze: true
steps: 1000
grid:
  variant:
    OVANet: {method: ovanet}
    Original: {method: ovanet_negatives, negatives: original}
  pair: office31
sensitivity:
  negative_threshold: [0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99]
