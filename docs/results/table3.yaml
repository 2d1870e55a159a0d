# The recipe table3_digits, with a smaller backbone and a tenth of the steps.
source: mnist
target: svhn
backbone: resnet18
steps: 1000
metric: {closed: accuracy, partial: accuracy, open: class_accuracy}
grid:
  variant:
    SO-R: {method: source_only, augment: weak}
    SO-A: {method: source_only}
    DANCE-R: {method: dance, augment: weak}
    DANCE-A: {method: dance}
    Proposed (λ1 = 0.1): {method: dance_contrastive, lambda1: 0.1}
    Proposed (λ1 = 0.03): {method: dance_contrastive}
  setting: [closed, partial, open]
report:
  published: table3_digits
