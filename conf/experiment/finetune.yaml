# @package _global_
# A pretrained timm backbone that learns along with one new head. docs/results.md has its runs.
experiment: finetune
data:
  image_size: 224
  train_crop: random
  min_crop_area: 0.6
  eval_crop: center
  flip: true
backbone:
  name: resnet18
  pretrained: true
  # A batch's own statistics spoil pretrained features where the images are unlike the old ones.
  frozen_statistics: true
  lr_multiplier: 0.3
  taps: 1
network:
  normalize_features: false
  standardize_features: true
  dropout: [0.0, 0.0, 0.0]
forest:
  init_scale: 0.1
  lr_multiplier: 10.0
softmax:
  lr_multiplier: 5.0
train:
  optimizer: adamw # its steps do not depend on the size of the gradient that a head sends down
  lr: 1.0e-3
  weight_decay: 0.05
  epochs: 3
  batch_size: 64
  micro_batch_size: 64
  warmup_share: 0.1667
  eval_every: 3
checkpoint:
  every_minutes: 10
