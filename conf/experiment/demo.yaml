# @package _global_
# A small dNDF.NET on scikit-learn's handwritten digits: minutes on a CPU.
defaults:
  - override /data: digits

experiment: demo
forest:
  depth: 6
  online_refresh: 500
train:
  epochs: 8
  warmup_share: 0.125
  batch_size: 64
  eval_train_images: 200
checkpoint:
  every_minutes: 1
wandb:
  mode: ${oc.env:WANDB_MODE,disabled}
