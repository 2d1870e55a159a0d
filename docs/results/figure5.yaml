# The recipe figure5_batch_size, with a smaller backbone and far fewer steps.
source: mnist
target: svhn
backbone: resnet18
steps: 400
metric: {closed: accuracy, partial: accuracy, open: class_accuracy}
grid:
  setting: [closed, partial, open]
  method: [source_only, source_contrastive, dance, dance_contrastive]
  batch_size: [18, 36, 72, 144]
