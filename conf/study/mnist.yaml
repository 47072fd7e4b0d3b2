# The paper's section 5.2.1: LeNet-5 on MNIST, with a forest and with a softmax, over three seeds.
# It takes 20 minutes on a core.
#   python train.py study=mnist data.root=DIR
stages:
  forest: { settings: experiment=mnist, seeds: [0, 1, 2] }
  softmax: { like: forest, settings: head=softmax }

rows:
  Forest: { stage: forest }
  Softmax: { stage: softmax }
differences:
  A forest for a softmax: [Forest, Softmax]
