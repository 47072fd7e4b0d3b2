# @package _global_
# Our recipe, sized for 64-pixel Tiny ImageNet on a CPU. Most of it is the defaults of config.yaml.
experiment: tiny
data:
  image_size: 64
  flip: true
  workers: 0
train:
  epochs: 7
  warmup_epochs: 1.5
checkpoint:
  every_minutes: 5
