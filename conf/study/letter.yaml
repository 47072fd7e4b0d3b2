# The forest's entry for Letter in the paper's table 1, over three seeds.
# It takes half an hour on a core.
#   python train.py study=letter data.root=FILE
stages:
  forest: { settings: experiment=letter, seeds: [0, 1, 2] }

rows:
  Forest: { stage: forest }
