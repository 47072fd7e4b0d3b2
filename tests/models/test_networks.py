import pytest
import torch

from dndfnet.launch.settings import run_config
from dndfnet.models.googlenet import GoogLeNet
from dndfnet.models.network import Network


def network(*overrides, classes=7, **options):
    return Network(run_config(overrides), classes, **options)


def images(count, side):
    return torch.randint(256, (count, side, side, 3), dtype=torch.uint8)


def test_googlenet_has_the_published_shapes():
    backbone = GoogLeNet(batch_norm=False, taps=3)
    tapped = backbone(torch.zeros(1, 3, 224, 224))
    assert [maps.shape[1:] for maps in tapped] == [(512, 14, 14), (528, 14, 14), (1024, 7, 7)]
    # The BVLC replication has 6,998,552 parameters with its last classifier.
    assert sum(p.numel() for p in backbone.parameters()) == 6_998_552 - 1025 * 1000


def test_the_paper_network_has_thirty_trees_of_depth_15():
    paper = network("experiment=paper", classes=1000, head_device="meta")
    assert paper.widths == [1024, 1024, 2064]
    assert [neck.side_layers[0][0].in_channels for neck in paper.necks[:2]] == [512, 1040]
    assert len(paper.trees) == 30
    for tree in paper.trees:
        assert (tree.splits.weight.shape, tree.leaves.shape) == ((32767, 500), (1000, 32768))


@pytest.mark.parametrize(
    ("overrides", "widths"),
    [
        (["experiment=baseline"], [1024, 1024, 2064]),
        (["experiment=baseline", "network.star_links=false"], [1024, 1024, 1024]),
        (["experiment=tiny", "forest.depth=2"], [512, 1040, 2064]),
        (["backbone.taps=1", "head=softmax"], [1024]),
    ],
)
def test_googlenet_takes_any_size_and_a_single_image(overrides, widths):
    model = network(*overrides)
    for count, side in [(1, 32), (2, 33), (2, 100), (1, 224)]:
        shapes = [each.shape for each in model.features(images(count, side))]
        assert shapes == [(count, width) for width in widths]


@pytest.mark.parametrize("name", ["resnet10t", "test_vit", "test_mambaout"])
@pytest.mark.parametrize("taps", [1, 3])
def test_timm_backbones_of_each_kind_of_output(name, taps):
    model = network(f"backbone.name={name}", f"backbone.taps={taps}", "data.image_size=64")
    assert [each.shape for each in model.features(images(2, 64))] == [(2, w) for w in model.widths]
    assert len(model.heads) == taps


def test_a_forest_and_its_control_start_from_the_same_backbone():
    backbones = []
    for head in ("forest", "softmax"):
        torch.manual_seed(1)
        backbones.append(network("backbone.name=test_resnet", f"head={head}").backbone.state_dict())
    torch.testing.assert_close(*backbones, rtol=0, atol=0)


def test_a_pass_for_the_leaves_sees_training_features_and_leaves_batch_norm_alone():
    model, batch = network("backbone.name=test_resnet").train(), images(4, 32)
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    features = model.features_for_leaves(batch)
    torch.testing.assert_close(dict(model.named_buffers()), before, rtol=0, atol=0)
    torch.testing.assert_close(features, model.features(batch))
    assert any(not buffer.equal(before[name]) for name, buffer in model.named_buffers())


def test_width_narrows_the_backbone_and_the_side_layers():
    narrow = network("experiment=paper", "backbone.width=0.0625", "head=softmax")
    assert narrow.backbone.channels == [32, 33, 64]
    assert narrow.widths == [64, 64, 129]
