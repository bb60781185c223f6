"""Models in NVIDIA's face layout give the same numbers on FaceConv2d."""

import copy

import pytest
import torch
from checks import (
    assert_matches,
    assert_matches_with_gradients,
    assert_same_with_gradients,
    conv_tolerance,
)
from torch import nn

from oslo_ext import FaceConv2d, Grid, fuse_face_padding, reference, reorder
from oslo_ext.functional import face_conv2d
from oslo_ext.layers.faces import ChannelsLastCappedGELU
from oslo_ext.ops.layout import as_signal


class HEALPixPadding(nn.Module):
    """physicsnemo's layer by name, attribute and result."""

    def __init__(self, p):
        super().__init__()
        self.p = p

    def forward(self, faces):
        grid = Grid(faces.shape[-1], "pad_xy")
        padded = reference.sphere_pad(as_signal(faces, grid.npix), self.p, grid, corners="fill")
        return padded.flatten(0, 1).flip(-1, -2).mT


@pytest.mark.parametrize(
    ("size", "stride", "dilation", "groups", "width"),
    [
        (3, 1, 1, 1, 1),
        (3, 1, 2, 2, 2),
        (3, 2, 1, 1, 1),
        (1, 2, 1, 1, 0),
        (4, 4, 1, 1, 0),
        (5, 2, 1, 4, 2),
    ],
)
def test_it_is_padding_and_then_conv2d(device, size, stride, dilation, groups, width):
    pad = HEALPixPadding(width)
    assert_matches_with_gradients(
        lambda x, w, b: face_conv2d(x, w, b, stride, dilation=dilation, groups=groups),
        lambda x, w, b: torch.conv2d(pad(x), w, b, stride, 0, dilation, groups),
        [torch.randn(24, 4, 4, 4), torch.randn(4, 4 // groups, size, size), torch.randn(4)],
        device,
        conv_tolerance(device, torch.float32),
    )


def test_faces_are_channels_last_and_may_have_a_dimension_of_their_own():
    layer, x = FaceConv2d(3, 5), torch.randn(2, 12, 3, 4, 4)
    folded = x.flatten(0, 1).to(memory_format=torch.channels_last)
    assert as_signal(folded, 192).data_ptr() == folded.data_ptr()
    assert layer(folded).is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(layer(x), layer(folded).unflatten(0, (2, 12)))
    assert layer(folded[:0]).shape == (0, 5, 4, 4)


@pytest.mark.parametrize("shape", [(11, 3, 4, 4), (12, 3, 4, 2), (3, 4, 3, 4, 4), (1, 3, 48)])
def test_other_shapes_are_refused(shape):
    with pytest.raises(ValueError, match=r"faces are \(12 \* batch"):
        FaceConv2d(3, 5)(torch.zeros(shape))


def test_reorder_knows_their_numbering():
    faces = reorder(torch.arange(48.0), "nested", "pad_xy").view(12, 2, 2)
    assert faces[1].tolist() == [[7, 5], [6, 4]]  # north comes first, and then east


def small_model():
    block = nn.Sequential(HEALPixPadding(2), nn.Conv2d(4, 4, 3, dilation=2), nn.ReLU(inplace=True))
    return nn.Sequential(HEALPixPadding(1), nn.Conv2d(2, 4, 3), block, nn.Conv2d(4, 3, 1))


def assert_same_model(ours, theirs, *inputs):
    parameters = [list(model.parameters()) for model in (ours, theirs)]
    assert_same_with_gradients((ours(*inputs), theirs(*inputs)), parameters, 1e-4)


def test_fusing_keeps_the_parameters_and_compiles_whole():
    theirs = small_model()
    ours = copy.deepcopy(theirs)
    parameters = list(ours.parameters())
    assert fuse_face_padding(fuse_face_padding(ours)) is ours
    assert all(a is b for a, b in zip(parameters, ours.parameters(), strict=True))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert not any(isinstance(module, HEALPixPadding) for module in ours.modules())
    x = torch.randn(24, 2, 4, 4)
    assert_same_model(ours, theirs, x)
    assert_same_model(torch.compile(ours, fullgraph=True, backend="aot_eager"), theirs, x)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([nn.Conv2d(1, 1, 3)], "no nn.Sequential in which"),
        ([HEALPixPadding(2), nn.Conv2d(1, 1, 3)], "padding=2"),
        ([HEALPixPadding(1), nn.Conv2d(1, 1, 3, padding=1)], "also pads by itself"),
    ],
)
def test_what_cannot_be_fused_is_refused_and_left_alone(layers, message):
    model = nn.Sequential(*layers)
    with pytest.raises(ValueError, match=message):
        fuse_face_padding(model)
    assert list(model) == layers


@pytest.mark.parametrize("kind", ["HEALPixRecUNet", "HEALPixUNet"])
def test_physicsnemos_own_models(kind):
    models = pytest.importorskip("physicsnemo.models.dlwp_healpix")
    config = pytest.importorskip("omegaconf").OmegaConf.create

    def part(name, **arguments):
        return {"_target_": f"physicsnemo.models.dlwp_healpix.layers.{name}", **arguments}

    gelu = {"_target_": "physicsnemo.nn.CappedGELU", "cap_value": 0.2}
    shared = {"conv_block": part("ConvNeXtBlock", activation=gelu)}
    shared |= {"n_channels": [3, 3, 3], "_recursive_": False}
    encoder = part(
        "UNetEncoder", down_sampling_block=part("HEALPixAvgPool"), dilations=[1, 2, 4], **shared
    )
    decoder = part(
        "UNetDecoder",
        up_sampling_block=part("TransposedConvUpsample"),
        output_layer=part("BasicConvBlock", kernel_size=1),
        recurrent_block=part("ConvGRUBlock") if kind == "HEALPixRecUNet" else None,
        dilations=[4, 2, 1],
        **shared,
    )
    theirs = getattr(models, kind)(config(encoder), config(decoder), 2, 2, 1, 1, 1, 2, presteps=0)
    ours = fuse_face_padding(copy.deepcopy(theirs))
    assert sum(isinstance(module, FaceConv2d) for module in ours.modules()) == 12
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    shapes = (1, 12, 1, 2), (1, 12, 2, 1), (12, 1)
    inputs = [torch.randn(*shape, 16, 16) for shape in shapes]
    assert_same_model(ours, theirs, inputs)
    assert any(isinstance(module, ChannelsLastCappedGELU) for module in ours.modules())
    with torch.no_grad():
        assert_matches(ours(inputs), theirs(inputs), 1e-4)
