from types import SimpleNamespace

import numpy as np
import pytest

from dndfnet.data.class_names import imagenet_classes
from dndfnet.reports.summary import obstacles
from dndfnet.reports.verdict import verdict


def side(head, error, **run):
    training = {"step": 9, "total_steps": 9}
    runs = [{"name": head, "training": training, "departures": {}, "pretraining": []} | run]
    return {"name": head, "head": head, "top5_error": error, "runs": runs}


def paired_test(difference, is_clear):
    interval = difference - 1, difference + 1
    return {"difference": difference, "interval": interval, "mcnemar_p": 0.01, "is_clear": is_clear}


def compared(difference, is_clear, means=None, reasons=(), settings=("head", "seed"), **run):
    return verdict(
        side("forest", 10 + difference, **run)
        | {"images": 50_000, "classes": 1000, "crops": 1, "not_comparable_because": reasons}
        | {"benchmark": "ImageNet", "unit": "images"}
        | {"baseline": side("softmax", 10)}
        | {
            "comparison": {
                "top5": paired_test(difference, is_clear),
                "means": means,
                "settings": settings,
            }
        }
    )


@pytest.mark.parametrize(
    ("difference", "is_clear", "words"),
    [
        (-2, True, "the forest beats the softmax"),
        (2, True, "the forest loses to the softmax"),
        (-2, False, "no clear difference"),
    ],
)
def test_the_verdict_follows_the_paired_test(difference, is_clear, words):
    sentence = compared(difference, is_clear)
    assert words in sentence
    assert "published 7.84% (dNDF.NET) and 10.02%" in sentence
    assert "not comparable" not in sentence
    assert "besides" not in sentence
    assert ". " not in sentence


def test_caveats_reach_the_verdict():
    assert "averaged there is no clear" in compared(-2, True, {"top5": paired_test(-1, False)})
    assert "not comparable" in compared(-2, True, reasons=["it is small"])
    assert "differ in train.epochs;" in compared(-2, True, settings=["head", "train.epochs"])
    assert "pretrained" in compared(-2, True, pretraining=["weights"])
    assert "departs from 1 of" in compared(-2, True, departures={"forest.depth": {}})


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, None),
        ({"labels": np.arange(49_999) % 1000}, "49,999 images"),
        ({"labels": np.arange(50_000) % 500}, "50 images of each class"),
        ({"classes": list(map(str, range(1000)))}, "WordNet"),
        ({"split": "holdout"}, "held out from the training set"),
        ({"unreadable": ["one"]}, "could not be read"),
    ],
)
def test_only_the_whole_validation_set_is_comparable(change, reason):
    full = {"labels": np.arange(50_000) % 1000, "classes": list(imagenet_classes())}
    result = SimpleNamespace(**full | {"split": "val", "unreadable": []} | change)
    result.about = result.tally = result
    assert [reason in found for found in obstacles(result)] == ([True] if reason else [])
