# Table 2 of Cho (2021): nine methods on VisDA-2017, in three class settings.
source: visda/train
target: visda/validation
backbone: resnet50
steps: 10000
metric: {closed: accuracy, partial: accuracy, open: class_accuracy}
grid:
  variant:
    SO: {method: source_only, augment: weak}
    DANN: {method: dann}
    ETN: {method: etn}
    STA: {method: sta}
    UAN: {method: uan}
    DANCE-R: {method: dance, augment: weak}
    DANCE-A: {method: dance}
    Proposed (λ1 = 0.1): {method: dance_contrastive, lambda1: 0.1}
    Proposed (λ1 = 0.03): {method: dance_contrastive}
  setting: [closed, partial, open]
report:
  published: table2_visda
