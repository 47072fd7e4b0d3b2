import torch
from PIL import Image


def validation(pictures):
    files = sorted(pictures.glob("val/*/*.png"))
    return files, torch.tensor([int(file.name[0]) for file in files])


def probabilities(model, files):
    return model(torch.stack([model.preprocess(Image.open(file)) for file in files])).exp()
