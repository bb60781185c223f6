"""timm's networks, moved with to_sphere."""

import pytest
import torch
from checks import assert_matches, assert_same_on_a_patch
from torch import nn

from oslo_ext import Grid, to_sphere

timm = pytest.importorskip("timm")
NETWORKS = ["resnet18.a1_in1k", "convnext_tiny", "efficientnet_b0"]


def network(name):
    """ResNet-18 is pretrained. In the others, no branch is scaled away and no signal dies out."""
    if "." in name:
        return timm.create_model(name, pretrained=True).eval()
    model = timm.create_model(name, num_classes=10)
    for path, parameter in model.named_parameters():
        if path.endswith("gamma"):
            nn.init.ones_(parameter)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum, module.eps = 1.0, 0.1  # a small eps would amplify rounding
    with torch.no_grad():
        model(torch.randn(16, 3, 64, 64))
    return model.eval()


@pytest.mark.parametrize("name", [*NETWORKS, "tf_mobilenetv3_small_075", "resnet10t"])
def test_on_a_patch_it_equals_the_planar_network(name):
    assert_same_on_a_patch(network(name), 64, 1e-4)


@pytest.mark.parametrize("name", NETWORKS)
def test_it_trains_on_the_whole_sphere_and_compiles_whole(name):
    moved, x = to_sphere(network(name)).train(), torch.randn(2, 3, 1, Grid(32).npix)

    def loss(model):
        return nn.functional.cross_entropy(model(x), torch.arange(2))

    before = loss(moved)
    before.backward()
    assert all(parameter.grad.any() for parameter in moved.parameters())
    torch.optim.SGD(moved.parameters(), 1e-5).step()
    with torch.no_grad():
        after = loss(moved)
        assert after < before
        assert_matches(loss(torch.compile(moved, fullgraph=True, backend="eager")), after, 1e-5)


@pytest.mark.parametrize(
    ("name", "call"), [("xcit_nano_12_p16_224", "arange"), ("mobilevit_xxs", "interpolate")]
)
def test_networks_that_need_rows_and_columns_are_refused(name, call):
    with pytest.raises(ValueError, match=f"cannot move {call} in"):
        to_sphere(timm.create_model(name))(torch.ones(1, 3, 1, Grid(32).npix))
