# @package _global_
# One head on features that do not change: a pretrained backbone's, which are computed once and
# stored, or the vectors of an .npz file. docs/results.md compares the heads under it.
experiment: probe
data:
  image_size: 224
  train_crop: center
  eval_crop: center
backbone:
  name: resnet18
  pretrained: true
  frozen: true
  taps: 1
network:
  normalize_features: false
  standardize_features: true
  dropout: [0.0, 0.0, 0.0]
forest:
  init_scale: 0.1
  lr_multiplier: 40.0
softmax:
  lr_multiplier: 2.0
train:
  epochs: 20
  warmup_share: 0.05
  batch_size: 200
  micro_batch_size: 200
  weight_decay: 4.0e-2
  weight_decay_samples: 5000 # the softmax's penalty is then scikit-learn's C=0.01
  eval_every: 5
checkpoint:
  every_minutes: 10
