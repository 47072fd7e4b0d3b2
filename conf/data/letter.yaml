# UCI's Letter Recognition. data.root is letter-recognition.data, or its folder.
defaults:
  - files
  - _self_

builtin: letter
