# @package _global_
# The recipe of `tiny` at ImageNet's size. It has never been trained at that size.
experiment: modern
data:
  image_size: 224
  train_crop: random
  eval_crop: center
  flip: true
  as_viewed: false # ImageNet's published errors ignore EXIF rotation
network:
  loss_weights: [1.0, 1.0, 1.0]
forest:
  depth: 12 # about four leaves a class
  split_inputs: 2064 # all that the widest head has; the paper's 500 make the splits 2.4 times smaller
  init_scale: 0.3
  lr_multiplier: 2.0
  online_refresh: 25000 # 25 samples a class, as in `tiny`
softmax:
  label_smoothing: 0.1
train:
  epochs: 90
  batch_size: 256
  micro_batch_size: 64
  lr: 0.1
  weight_decay: 1.0e-4 # far below that of `tiny`, which has under 1% of the steps
  clip_norm: 2.0
  warmup_share: 0.0556
  eval_train_images: 10000
wandb:
  every_steps: 100
