# @package _global_
# dNDF.NET as the paper prints it: `paper` without any of the rules that we added.
# Where the paper is silent, as on dropout, it has `paper`'s assumptions unless they are below.
defaults:
  - paper
  - _self_

experiment: literal
network:
  standardize_features: false # published [P]
forest:
  fit_when: before # assumed [A], as in Algorithm 1
  fit_from: uniform # assumed [A], as in Algorithm 1
  fit_per_class: 0 # published [P]
  scouts: null # published [P]
  init_scale: 0.3 # assumed [A]
  lr_multiplier: 10.0 # assumed [A]; chosen on a small copy of the run
  level_gain: 1.0 # published [P]
  max_norm: null # published [P]
train:
  statistics_samples: null # published [P]
  lr: 0.004 # assumed [A]; chosen on a small copy of the run
  weight_decay: 7.0e-4 # assumed [A]; the same
  clip_norm: null # assumed [A]
