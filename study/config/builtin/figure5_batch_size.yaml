# Figure 5 of Cho (2021): score against batch size on MNIST → SVHN, with and without the contrastive loss.
source: mnist
target: svhn
backbone: resnet50
steps: 10000
metric: {closed: accuracy, partial: accuracy, open: class_accuracy}
grid:
  setting: [closed, partial, open]
  method: [source_only, source_contrastive, dance, dance_contrastive]
  batch_size: [18, 36, 72, 144]
