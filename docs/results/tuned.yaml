source: mnist
target: svhn
setting: closed
backbone: resnet18
steps: 500
method: dance
lambda2: 0.16840480524335916
tau: 0.04828656452651018
rho_fraction: 0.8294484881503674
margin: 0.6121025326485885
lr: 0.087864384412516
augment_strength: 0.7483057302602668
invert: 0.3207452523548201
seeds:
- 0
- 1
- 2
metric: accuracy
select_fraction: 0.3
report:
  part: test
