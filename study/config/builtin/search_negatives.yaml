# Tune OVANet with and without negatives on Office-31, then vary their threshold and weight, and the batch size.
source: office31/amazon
target: office31/webcam
setting: open
backbone: resnet50
steps: 10000
grid:
  method: [ovanet, ovanet_negatives]
search:
  trials: 30
  space: [negative_threshold, negative_weight, lr, batch_size]
sensitivity: [negative_threshold, negative_weight, batch_size]
