# scikit-learn's 1,797 handwritten digits. Giving data.root replaces them.
defaults:
  - files
  - _self_

builtin: digits
image_size: 32
workers: 0
