# Our own recipe, `tiny`, from scratch on 40 classes of Tiny ImageNet. It takes hours on a CPU.
#   python train.py study=from_scratch data.root=DIR
settings: >-
  experiment=tiny train.eval_every=12 train.eval_train_images=0 train.decay_biases=true
  train.warmup_epochs=1 precision=bfloat16
  'data.classes=[n01443537, n01742172, n01784675, n01944390, n02002724, n02094433, n02123045,
  n02132136, n02231487, n02281406, n02410509, n02481823, n02669723, n02791270, n02814533,
  n02841315, n02909870, n02963159, n03026506, n03126707, n03255030, n03404251, n03584254,
  n03662601, n03770439, n03838899, n03937543, n03983396, n04070727, n04146614, n04259630,
  n04328186, n04398044, n04486054, n04532670, n04597913, n07615774, n07734744, n07871810,
  n09246464]'

stages:
  forest: { seeds: [0, 1, 2] }
  softmax: { like: forest, settings: head=softmax }

rows:
  Forest: { stage: forest }
  Softmax: { stage: softmax }
differences:
  Forests for softmaxes: [Forest, Softmax]
