"""The page of `dndfnet-predict explain=FILE.html`: each tree's vote and its likeliest paths."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dndfnet.evaluation.examples import thumbnail
from dndfnet.evaluation.tally import head_names
from dndfnet.inference.branches import Branch
from dndfnet.inference.model import Explanation, Model, TreeVote
from dndfnet.reports.pages import render

_MOST_NAMED = 3  # classes on one side of a turn
_ENOUGH = 0.9  # of a tree's vote, after which no more of its paths are shown


def card(model: Model, file: str, pixels: Tensor, why: Explanation, k: int) -> dict[str, Any]:
    """What the page shows of one image, which is uint8 [height, width, 3]."""
    names = model.class_names
    forests = []
    for head, name in enumerate(head_names(len(model.network.heads))):
        votes = [vote for vote in why.trees if vote.head == head]
        mean: Any = sum(vote.probabilities for vote in votes) / len(votes)
        trees = [_tree(vote, names) for vote in votes]
        forests.append(
            {
                "name": name,
                "top": _top(mean, names),
                "counts": bool(votes[0].weight),
                "trees": trees,
                "carried": sum(tree["carried"] for tree in trees) / len(trees),
            }
        )
    top = _top(why.probabilities, names, k)
    return {"file": file, "jpeg": thumbnail(pixels), "top": top, "forests": forests}


def explanations_page(cards: Sequence[dict[str, Any]], paths: int | None) -> str:
    return render("explanations.html", title="Why these labels?", cards=cards, paths=paths)


def _top(probabilities: Tensor, names: Sequence[str], k: int = 1) -> list[tuple[str, float]]:
    shares, labels = probabilities.sort(descending=True, stable=True)
    top = zip(labels[:k].tolist(), shares[:k].tolist(), strict=True)
    return [(names[label], share) for label, share in top]


def _tree(vote: TreeVote, names: Sequence[str]) -> dict[str, Any]:
    """A path is told from the turn at which it leaves those before it."""
    branches = []
    told: set[tuple[str, ...]] = set()  # nodes, each as the turns that lead to it
    carried = 0.0
    for branch in vote.branches:
        if carried >= _ENOUGH:
            break
        sides = tuple(decision.side for decision in branch.decisions)
        nodes = {sides[: level + 1] for level in range(len(sides))}
        branches.append(in_words(branch, names, start=len(nodes & told)))
        told |= nodes
        carried += branch.probability
    return {"top": _top(vote.probabilities, names), "branches": branches, "carried": carried}


def in_words(branch: Branch, names: Sequence[str], start: int = 0) -> dict[str, Any]:
    """Gives what branch.html shows of a branch, without the first `start` turns."""

    def listed(classes: Sequence[int]) -> str:
        first, more = classes[:_MOST_NAMED], len(classes) - _MOST_NAMED
        text = ", ".join(names[label] for label in first) or "no class in particular"
        return f"{text} and {more:,} more" if more > 0 else text

    turns = [
        (number, probability, listed(towards), listed(away))
        for number, (_, probability, towards, away) in enumerate(branch.decisions, 1)
    ]
    return {"share": branch.probability, "turns": turns[start:], "end": listed(branch.classes)}
