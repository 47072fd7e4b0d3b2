# @package _global_
# CPU nodes. The ranks talk over Gloo.
defaults:
  - auto@cluster
  - _self_

device: cpu
precision: float32
cluster:
  timeout_minutes: 120
data:
  workers: 0 # decoding is cheap beside the network here, and workers would take its cores
