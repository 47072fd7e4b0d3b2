# @package _global_
# GoogLeNet★ with softmax heads, the 10.02% row. Each setting is published, in the paper [P],
# its supplement [S] or GoogLeNet [G], or assumed by us [A]. docs/method.md gives the reasons.
experiment: baseline
head: softmax # published [P]
precision: float32 # assumed [A]
planned: [train.micro_batch_size] # assumed [A]; does not change the result
data:
  image_size: 100 # published [S]
  train_crop: resize # assumed [A]: no augmentation
  eval_crop: resize # assumed [A]
  flip: false # assumed [A]
  as_viewed: false # assumed [A]: ImageNet's published errors ignore EXIF rotation
backbone:
  name: googlenet # published [P]
  batch_norm: false # published [G]
  taps: 3 # published [G]
network:
  star_links: true # published [P]
  side_layers: true # published [G]
  normalize_features: false # published [G]
  dropout: [0.7, 0.7, 0.4] # published [G]
  loss_weights: [0.3, 0.3, 1.0] # published [G]
  predict: last # assumed [A], as in GoogLeNet
softmax:
  lr_multiplier: 1.0 # published [G]
  label_smoothing: 0.0 # published [G]
train:
  epochs: 250 # assumed [A], as in GoogLeNet
  batch_size: 50 # published [S]
  micro_batch_size: 50 # assumed [A]; changes memory and speed, not the result
  lr: 0.01 # published [G]
  optimizer: sgd # published [S]
  momentum: 0.9 # published [S]
  weight_decay: 2.0e-4 # published [G]
  decay_biases: false # published [G]
  warmup_epochs: 0 # published [S]: the schedule has none
  schedule: step # published [S]
  step_epochs: 8 # published [S]
  step_factor: 0.96 # published [S]
  clip_norm: null # assumed [A]; none is published. Give 5 if the loss has spikes
  eval_every: 1 # assumed [A]; does not change the result
  eval_train_images: 10000 # assumed [A]; does not change the result
wandb:
  every_steps: 1000 # assumed [A]; does not change the result
