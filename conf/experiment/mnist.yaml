# @package _global_
# The paper's section 5.2.1: LeNet-5 with a forest, or with head=softmax its baseline.
# Each head has the best of three trials on a hold-out. The forest's varied its rate, multiplier,
# initial scale and initial leaves, and the softmax's its rate and label smoothing.
defaults:
  - override /data: mnist

experiment: mnist
backbone:
  name: lenet
  taps: 1
network:
  normalize_features: false
  dropout: [0.5, 0.5, 0.5]
forest:
  trees: 10
  depth: 5
  split_inputs: 500
  init_scale: 0.3
  lr_multiplier: 3.0
softmax:
  lr_multiplier: 1.0
  label_smoothing: 0.1
train:
  epochs: 8
  batch_size: 100
  lr: 0.08
  warmup_share: 0.0625
  clip_norm: 2.0
  eval_every: 4
checkpoint:
  every_minutes: 5
wandb:
  every_steps: 50
