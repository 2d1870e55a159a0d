# Two points of figure5.yaml at the 1,000 steps of table3.yaml.
# To reuse the runs at batch size 36, pass the study directory of table3.yaml to `--reuse`.
source: mnist
target: svhn
setting: closed
backbone: resnet18
steps: 1000
method: dance_contrastive
grid:
  batch_size: [18, 36]
