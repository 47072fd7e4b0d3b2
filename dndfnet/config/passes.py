"""The pass plan: which samples go through the backbone twice in a step, and why.

A sample normally goes forward and back once. Four things need features before that, and so a
first pass: the batch's statistics, a leaf fit, a tree that catches up, and a penalty. The step, the
planner and the settings all read the answer here.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

from dndfnet.config.registry import is_plugin_head


@dataclass(frozen=True)
class Traits:
    """What only a built network knows about its plug-ins. The defaults are the stock network's."""

    has_weights_below_the_heads: bool = True
    head_has_batch_norm: bool = False
    head_has_the_stock_loss: bool = True
    head_has_a_penalty: bool = False
    head_can_go_by_class: bool = True


@dataclass(frozen=True)
class StepPasses:
    """The passes of one step."""

    # Which samples make a first pass. "measured" are the plan's `statistics_samples`, or else all.
    first_pass: Literal["none", "measured", "all"]
    keeps_graphs: bool  # if true, the first pass is the training pass too, and there is no second
    catch_up_steps: int


@dataclass(frozen=True)
class PassPlan:
    """The passes of a run. `of_step` gives those of each step."""

    features_learn: bool
    treats_samples_alone: bool  # no layer's output depends on the rest of its micro-batch
    standardizes_by_batch: bool  # features that cannot learn are measured once instead
    can_measure_a_part: bool
    statistics_samples: int | None  # None if the whole batch gives the statistics
    fit_when: Literal["before", "after"] | None  # None unless leaves are fitted to each batch
    goes_by_class: bool  # once the leaves are sparse enough
    has_a_penalty: bool
    can_catch_up: bool
    catch_up_steps: int
    catch_up_ends: float  # the first step without them

    @property
    def measures_a_part(self) -> bool:
        return self.statistics_samples is not None

    def of_step(self, step: int, rank_samples: int, micro_batch_size: int) -> StepPasses:
        """`rank_samples` is the most samples that any rank has in this step."""
        if not (self.standardizes_by_batch or self.fit_when or self.has_a_penalty):
            return StepPasses("none", keeps_graphs=False, catch_up_steps=0)
        catch_up_steps = self.catch_up_steps if step < self.catch_up_ends else 0
        keeps_graphs = self.standardizes_by_batch and rank_samples <= micro_batch_size
        needs_all = self.fit_when == "before" or catch_up_steps > 0 or self.has_a_penalty
        if needs_all or keeps_graphs:
            return StepPasses("all", keeps_graphs, catch_up_steps)
        return StepPasses("measured", keeps_graphs=False, catch_up_steps=0)


def plan_passes(config: Any, traits: Traits | None = None) -> PassPlan:
    """`config` is a run's `Config`. Without `traits`, a plug-in counts as changing nothing."""
    traits = traits or Traits()
    backbone, forest, train = config.backbone, config.forest, config.train

    backbone_learns = not (backbone.frozen or backbone.inputs)
    may_learn = backbone_learns or _has_side_layers(config)
    features_learn = may_learn and traits.has_weights_below_the_heads
    standardizes_by_batch = config.network.standardize_features and features_learn

    # Measuring a part takes the samples in order of class. Whatever compares the samples of a
    # micro-batch would then see only a few classes, and a plug-in's own loss may do that.
    treats_samples_alone = _layers_treat_samples_alone(config) and not traits.head_has_batch_norm
    has_our_loss = traits.head_has_the_stock_loss and config.has_trees
    is_safe = treats_samples_alone and (has_our_loss or not is_plugin_head(config.head))
    can_measure_a_part = standardizes_by_batch and backbone_learns and is_safe
    is_a_part = (train.statistics_samples or math.inf) < train.batch_size

    fits_to_batch = config.has_trees and forest.leaf_schedule == "batch"
    can_catch_up = config.has_trees and forest.can_catch_up and features_learn
    return PassPlan(
        features_learn=features_learn,
        treats_samples_alone=treats_samples_alone,
        standardizes_by_batch=standardizes_by_batch,
        can_measure_a_part=can_measure_a_part,
        statistics_samples=train.statistics_samples if can_measure_a_part and is_a_part else None,
        fit_when=forest.fit_when if fits_to_batch else None,
        goes_by_class=fits_to_batch and forest.scouts is not None and traits.head_can_go_by_class,
        has_a_penalty=traits.head_has_a_penalty,
        can_catch_up=can_catch_up,
        catch_up_steps=forest.catch_up_steps if can_catch_up else 0,
        # A tree's turn comes once in `forest.trees` steps, on average.
        catch_up_ends=(forest.catch_up_turns or math.inf) * forest.trees,
    )


def _has_side_layers(config: Any) -> bool:
    return config.network.side_layers and config.backbone.taps > 1


def _layers_treat_samples_alone(config: Any) -> bool:
    """Batch norm sees each micro-batch, and so may the dropout of another backbone that trains."""
    backbone = config.backbone
    if config.network.normalize_features or (backbone.batch_norm and _has_side_layers(config)):
        return False
    if backbone.frozen or backbone.inputs or backbone.name == "lenet":
        return True
    return backbone.name == "googlenet" and (backbone.frozen_statistics or not backbone.batch_norm)
