# Table 3's SO-A, with target batches updating batch norm as in DANCE. No loss term uses them.
source: mnist
target: svhn
setting: closed
backbone: resnet18
steps: 1000
method: source_only
target_statistics: true
