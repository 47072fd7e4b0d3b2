# @package _global_
# dNDF.NET as the paper prints it: `paper` without any of the rules that we added.
defaults:
  - paper
  - _self_

experiment: literal
network:
  standardize_features: false # published [P]
forest:
  catch_up_steps: 0 # published [P]
  catch_up_turns: null # published [P]
  fit_when: before # assumed [A], as in Algorithm 1
  fit_from: uniform # assumed [A], as in Algorithm 1
  scouts: null # published [P]
  level_gain: 1.0 # published [P]
  max_norm: null # published [P]
train:
  statistics_samples: null # published [P]
