# MNIST. data.root is the folder of its four IDX files; without it, torchvision downloads them.
defaults:
  - files
  - _self_

builtin: mnist
image_size: 28
workers: 0
