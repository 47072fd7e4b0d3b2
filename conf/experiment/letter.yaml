# @package _global_
# The Letter column of the paper's table 1: a forest with no network. docs/method.md has the
# published settings and our reasons to depart from them.
defaults:
  - override /data: letter

experiment: letter
network:
  normalize_features: false
  standardize_features: true
  dropout: [0.0, 0.0, 0.0]
forest:
  trees: 70
  depth: 10
  split_inputs: 8
  inputs_per: node
  initial_leaves: uniform
  lr_multiplier: 1.0
  init_scale: 3.0
  leaf_schedule: epoch
  leaf_iterations: 2
  fit_from: last
softmax:
  lr_multiplier: 1.0
train:
  optimizer: adamw
  epochs: 30
  warmup_share: 0.0333
  batch_size: 500
  micro_batch_size: 500
  lr: 0.1
  schedule: constant
  weight_decay: 0.0
  eval_every: 5
checkpoint:
  every_minutes: 5
