# @package _global_
# The recipe of `tiny` at ImageNet's size. It has never been trained at that size.
experiment: modern
data:
  image_size: 224
  train_crop: random
  eval_crop: center
  flip: true
forest:
  depth: 12 # about four leaves a class
  online_refresh: 25000 # 25 samples a class, as in `tiny`
train:
  epochs: 90
  batch_size: 256
  micro_batch_size: 64
  lr: 0.1
  weight_decay: 1.0e-4
  warmup_epochs: 5
  eval_train_images: 10000
wandb:
  every_steps: 100
