# @package _global_
# Our recipe, sized for 64-pixel Tiny ImageNet on a CPU: for each head, the best of six trials
# on a hold-out, trained for longer. The rest is the defaults.
experiment: tiny
data:
  image_size: 64
  flip: true
  workers: 0
network:
  loss_weights: [1.0, 1.0, 1.0]
forest:
  split_inputs: 2064 # all that the widest head has
  init_scale: 0.3
  lr_multiplier: 2.0
softmax:
  label_smoothing: 0.1
train:
  epochs: 12
  warmup_share: 0.0833
  weight_decay: 5.0e-3
  clip_norm: 2.0
checkpoint:
  every_minutes: 5
