# `paper` from scratch on 40 classes of Tiny ImageNet, with ten drawn trees a forest. A tree has only
# 29 turns. It takes 25 minutes on a core.
#   python train.py study=drawn_trees data.root=DIR
settings: experiment=paper data.workers=0 forest.depth=9 train.eval_train_images=0
scoring: split=holdout

stages:
  forest:
    settings: >-
      data.image_size=32 data.holdout_per_class=50 train.batch_size=1000 train.micro_batch_size=1000
      train.epochs=16 train.eval_every=4 train.warmup_epochs=2
      'data.classes=[n01443537, n01742172, n01784675, n01944390, n02002724, n02094433, n02123045,
      n02132136, n02231487, n02281406, n02410509, n02481823, n02669723, n02791270, n02814533,
      n02841315, n02909870, n02963159, n03026506, n03126707, n03255030, n03404251, n03584254,
      n03662601, n03770439, n03838899, n03937543, n03983396, n04070727, n04146614, n04259630,
      n04328186, n04398044, n04486054, n04532670, n04597913, n07615774, n07734744, n07871810,
      n09246464]'
  softmax: { like: forest, settings: head=softmax }

  lenet_forest: # on other classes, as the order of fit and step was chosen here
    settings: >-
      backbone.name=lenet backbone.taps=1 data.image_size=28 data.holdout_per_class=100
      train.batch_size=500 train.micro_batch_size=500 train.epochs=9 train.warmup_epochs=1
      train.eval_every=3
      'data.classes=[n03388043, n03400231, n03444034, n03544143, n03617480, n03649909, n03706229,
      n03763968, n03804744, n03837869, n03891332, n03930313, n03976657, n03980874, n04008634,
      n04067472, n04099969, n04133789, n04179913, n04254777, n04275548, n04311004, n04366367,
      n04376876, n04417672, n04465501, n04501370, n04532106, n04560804, n04596742, n07579787,
      n07614500, n07711569, n07720875, n07749582, n07768694, n07875152, n09193705, n09332890,
      n12267677]'
  lenet_softmax: { like: lenet_forest, settings: head=softmax }
  lenet_fit_before: { like: lenet_forest, settings: forest.fit_when=before }
  lenet_no_catching_up: { like: lenet_forest, settings: forest.catch_up_steps=0 }

rows:
  GoogLeNet★, forest: { stage: forest }
  GoogLeNet★, softmax: { stage: softmax }
  LeNet-5, forest: { stage: lenet_forest }
  LeNet-5, softmax: { stage: lenet_softmax }
  LeNet-5, leaves fitted first: { stage: lenet_fit_before }
  LeNet-5, no catching up: { stage: lenet_no_catching_up }
differences:
  On GoogLeNet★: ["GoogLeNet★, forest", "GoogLeNet★, softmax"]
  On LeNet-5: ["LeNet-5, forest", "LeNet-5, softmax"]
