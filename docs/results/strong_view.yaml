# Table 3's SO-R and SO-A in the closed setting, with either the paper's backbone or the recipe's 10,000 steps.
source: mnist
target: svhn
setting: closed
method: source_only
grid:
  variant:
    ResNet-50, 1,000 steps: {backbone: resnet50, steps: 1000}
    ResNet-18, 10,000 steps: {backbone: resnet18, steps: 10000}
  augment: [weak, strong]
