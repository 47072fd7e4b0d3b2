# @package _global_
# Our recipe for dNDF.NET. Each setting is published, in the paper [P], its supplement [S] or GoogLeNet [G],
# or assumed by us [A]. docs/method.md gives the reasons.
experiment: paper
head: forest # published [P]
precision: float32 # assumed [A]
planned: [train.micro_batch_size, forest.routing_cache_gib] # assumed [A]; does not change the result
data:
  image_size: 100 # assumed [A]; published for the baseline only [S]
  train_crop: resize # published [P]: no augmentation
  eval_crop: resize # assumed [A]
  flip: false # published [P]
  as_viewed: false # assumed [A]: ImageNet's published errors ignore EXIF rotation
backbone:
  name: googlenet # published [P]
  batch_norm: false # published [G]
  taps: 3 # published [P]
network:
  star_links: true # published [P]
  side_layers: true # published [G]
  normalize_features: false # published [G]
  standardize_features: true # assumed [A], a rule of ours: without it the trees learn slowly, or collapse
  dropout: [0.0, 0.0, 0.0] # assumed [A]; under GoogLeNet's, drawn trees learn poorly
  loss_weights: [0.3, 0.3, 1.0] # assumed [A], as in GoogLeNet
  predict: mean # published [P]
forest:
  trees: 10 # published [P]
  depth: 15 # published [P]
  split_inputs: 500 # published [P]
  inputs_per: node # published [P]
  trees_per_step: one # published [P]; that it is one of each forest is assumed [A]
  leaf_schedule: batch # published [P]
  leaf_iterations: 20 # published [P]
  fit_when: after # assumed [A], a rule of ours: a fit before the step teaches the backbone to memorise the batch
  fit_from: last # assumed [A], a rule of ours: Algorithm 1 starts each fit from uniform leaves
  scouts: 8 # assumed [A], a rule of ours: lets a tree train over only the nodes that each class needs
  fit_per_class: 50 # assumed [A], a rule of ours: it acts only on smaller batches
  floor: 1.0e-4 # assumed [A]; keeps the loss finite
  initial_leaves: uniform # assumed [A], as in Algorithm 1
  init_scale: 3.0 # assumed [A]; chosen on a small copy of the run
  lr_multiplier: 30.0 # assumed [A]; the same
  level_gain: 1.4 # assumed [A], a rule of ours: under one rate the deep levels hardly move
  max_norm: 2.0 # assumed [A], a rule of ours: unbounded splits harden, and a deep tree then memorises its samples
softmax: # for head=softmax, the matched control
  lr_multiplier: 3.0 # assumed [A]; chosen on a small copy of the run
  label_smoothing: 0.0 # assumed [A]
train:
  epochs: 1000 # published [S]
  batch_size: 100000 # published [S]
  micro_batch_size: 50 # assumed [A]; changes memory and speed, not the result
  statistics_samples: 2000 # assumed [A], a rule of ours: the rest of a batch then needs only one pass
  optimizer: sgd # published [P]
  momentum: 0.9 # assumed [A]; published for the baseline only [S]
  weight_decay: 2.0e-3 # assumed [A]; a thirtieth of the best on the small copy
  lr: 0.05 # assumed [A]
  decay_biases: false # published [G]
  warmup_share: 0.02 # assumed [A]
  schedule: cosine # assumed [A]
  clip_norm: 5.0 # assumed [A]
  eval_every: 5 # assumed [A]; does not change the result
  eval_train_images: 10000 # assumed [A]; does not change the result
