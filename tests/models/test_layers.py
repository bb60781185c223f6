"""The layers as drop-ins for torch.nn's, and OSLO's other operators."""

import healpy
import numpy as np
import pytest
import torch
from checks import assert_matches
from torch import nn

import oslo_ext
from oslo_ext import Grid, SphereConv2d, reference
from oslo_ext.functional import sphere_conv2d
from oslo_ext.ops import native

FACE = Grid.block(8, 4, range(8), range(8))


@pytest.mark.parametrize(
    "arguments",
    [
        (3, 1, 1),
        (3, 2, 1),
        (2, 2, 0),
        (1, 1, 0, 2),
        (1, 2, 0),
        (3, 1, 2, 2, 2),
        (7, 2, 3),
        (4, 2, 1),
        (8, 8),
    ],
    ids=str,
)
def test_on_one_face_it_is_conv2d_from_the_same_seed(arguments):
    layers = []
    for kind in nn.Conv2d, SphereConv2d:
        torch.manual_seed(1)
        layers.append(kind(4, 6, *arguments))
    planar, spherical = layers
    x = torch.randn(2, 4, 8, 8)
    assert_matches(spherical(x.flatten(2), FACE), planar(x).flatten(2), 1e-5)
    for name in "kernel_size", "stride", "padding", "dilation", "groups", "padding_mode":
        assert getattr(spherical, name) == getattr(planar, name)
    planar.load_state_dict(spherical.state_dict())
    copied = SphereConv2d.from_conv2d(planar, grid=FACE)
    assert torch.equal(copied(x.flatten(2)), spherical(x.flatten(2), FACE))


@pytest.mark.parametrize(
    "arguments",
    [(2, 2, 0), (3, 2, 1, 1), (4, 2, 1), (3, 1, 2, 0, 2, True, 2), (4, 4, 0, 0, 2)],
    ids=str,
)
def test_on_one_face_transposed_is_conv_transpose2d(arguments):
    planar, side = nn.ConvTranspose2d(4, 6, *arguments), 8 // arguments[1]
    spherical = oslo_ext.SphereConvTranspose2d(4, 6, *arguments, grid=FACE)
    spherical.load_state_dict(planar.state_dict())
    x = torch.randn(2, 4, side, side)
    assert spherical.output_padding == planar.output_padding
    assert_matches(spherical(x.flatten(2)), planar(x).flatten(2), 1e-5)


def test_what_no_face_can_hold_is_refused():
    with pytest.raises(ValueError, match=r"output_padding=0.*use 1"):
        oslo_ext.SphereConvTranspose2d(3, 5, 3, 2, 1, 0)


@pytest.mark.parametrize(
    "normed", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm]
)
def test_spectral_norm_of_the_transposed_layer_is_torchs(normed):
    planar = normed(nn.ConvTranspose2d(4, 6, 2, 2))
    spherical = normed(oslo_ext.SphereConvTranspose2d(4, 6, 2, grid=FACE))
    spherical.load_state_dict(planar.state_dict())
    x = torch.randn(2, 4, 4, 4)
    assert_matches(spherical(x.flatten(2)), planar(x).flatten(2), 1e-5)


@pytest.mark.parametrize(
    "layer",
    [
        SphereConv2d(4, 6, stride=2),
        SphereConv2d(4, 4, stride=2, groups=4),
        SphereConv2d(4, 6, 2, 2, groups=2),
        oslo_ext.SphereConvTranspose2d(4, 6),
        oslo_ext.SphereSubpixelConv2d(4, 2),
        oslo_ext.SphereSubpixelConv2d(4, 2, bias=False),
        oslo_ext.SphereMultiHopConv2d(4, 6, 2, "concat"),
        oslo_ext.SphereMaxPool2d(),
        oslo_ext.SpherePixelShuffle(),
        oslo_ext.SphereUpsample(),
        oslo_ext.SphereBilateralFilter(1, 1.0, 1.0),
    ],
    ids=lambda layer: type(layer).__name__,
)
@pytest.mark.parametrize("steps", [1, 3])
def test_each_time_step_is_a_sphere(layer, steps):
    x = torch.randn(2, 4, steps, 48).to(memory_format=torch.channels_last)
    out = layer(x)
    assert_matches(out, torch.stack([layer(step) for step in x.unbind(2)], 2), 1e-5)
    assert out.is_contiguous(memory_format=torch.channels_last)


def test_a_guide_and_a_mask_may_have_time_steps():
    layer, (x, guide) = oslo_ext.SphereBilateralFilter(1, 1.0, 1.0), torch.randn(2, 2, 1, 3, 48)
    mask = x > -1
    steps = [layer(x[:, :, t], guide=guide[:, :, t], mask=mask[:, :, t]) for t in range(3)]
    assert_matches(layer(x, guide=guide, mask=mask), torch.stack(steps, 2), 1e-6)


def test_subpixel_with_a_bias_is_convolution_then_shuffle():
    layer, x = oslo_ext.SphereSubpixelConv2d(3, 2), torch.randn(1, 3, 48)
    expected = reference.sphere_pixel_shuffle(reference.sphere_conv2d(x, layer.weight, layer.bias))
    assert_matches(layer(x), expected, 1e-5)


def test_outputs_are_pixel_major():
    assert SphereConv2d(3, 5)(torch.randn(2, 3, 48)).mT.is_contiguous()


@pytest.mark.parametrize(
    ("keyword", "value", "message"),
    [
        ("kernel_size", 0, "kernel_size=0"),
        ("kernel_size", (3, 1), "kernel_size=.*both axes"),
        ("kernel_size", 2, "kernel_size=2 has no centre"),
        ("stride", 4, "stride 4.*is stride=2"),
        ("padding", 0, "padding=0"),
        ("padding", "valid", "padding='valid'"),
        ("padding_mode", "reflect", "padding_mode='reflect'"),
        ("dilation", 0, "dilation=0"),
        ("groups", 3, "groups=3"),
        ("corners", "mean", "corners must be one of"),
    ],
)
def test_unsupported_arguments_are_refused_by_name(keyword, value, message):
    with pytest.raises(ValueError, match=message):
        SphereConv2d(4, 4, **{keyword: value})


@pytest.mark.parametrize(
    ("x", "grid", "message"),
    [
        (torch.zeros(1, 3, 50), None, "50 pixels are not a whole.*pass grid="),
        (torch.zeros(1, 3, 108), None, 'order="ring"'),
        (torch.zeros(1, 3, 48), Grid(4), "48 pixels.*has 192"),
        (torch.zeros(1, 4, 48), None, "expects 3 channels.*x.mT"),
        (torch.zeros(1, 3, 1, 4, 12), None, r"\(batch, channels, pixels\)"),
        (torch.zeros(1, 3, 48, dtype=torch.uint8), None, r"\.float\(\)"),
        (torch.zeros(1, 3, 48).double(), None, r"float64.*float32.*\.to\(\)"),
        (torch.zeros(1, 3, 48, device="meta"), None, r"meta.*cpu.*\.to\(\)"),
        (np.zeros((1, 3, 48)), None, "torch.as_tensor"),
    ],
)
def test_bad_input_names_the_cause_and_the_remedy(x, grid, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        SphereConv2d(3, 2)(x, grid)


def test_a_build_without_cuda_says_how_to_rebuild(monkeypatch):
    monkeypatch.setattr(native.module, "backends", {"portable": 0})
    with pytest.raises(RuntimeError, match="OSLO_EXT_CUDA=1 pip install"):
        oslo_ext.choose_conv_kernel("cuda:7", torch.float32)


def test_oslo_weights_follow_healpys_neighbour_order():
    theirs, x = torch.randn(9, 3, 5), torch.randn(2, 192, 3)
    taps = np.vstack([np.arange(192), healpy.get_all_neighbours(4, np.arange(192), nest=True)])
    expected = torch.einsum(
        "btni,tio->bno", x[:, taps] * torch.tensor(taps >= 0)[..., None], theirs
    )
    weight = oslo_ext.from_oslo_weight(theirs)
    assert_matches(sphere_conv2d(x.mT, weight).mT, expected, 1e-5)
    assert torch.equal(oslo_ext.to_oslo_weight(weight), theirs)


@pytest.mark.parametrize("aggregation", ["sum", "concat", "max"])
def test_multi_hop_aggregates_its_chain(aggregation):
    layer, x = oslo_ext.SphereMultiHopConv2d(2, 6, 3, aggregation), torch.randn(1, 2, 192)
    chain = [x]
    for hop in layer.hops:
        chain.append(reference.sphere_conv2d(chain[-1], hop.weight, hop.bias))
    links = torch.stack(chain[1:], 1)
    expected = {"sum": links.sum(1), "concat": links.flatten(1, 2), "max": links.amax(1)}
    assert layer(x).shape == (1, 6, 192)
    assert_matches(layer(x), expected[aggregation], 1e-5)


def test_patches_split_join_and_share_one_grid():
    x, layer = torch.randn(2, 3, 768), SphereConv2d(3, 2)
    patches = oslo_ext.split_patches(x, 4)
    assert torch.equal(patches[48 + 7], x[1, :, Grid.patch(8, 4, 7).pixels])
    assert torch.equal(oslo_ext.join_patches(patches, 8), x)
    assert_matches(layer(patches, Grid.patch(8, 4, 0)), layer(patches, Grid.patch(8, 4, 15)), 1e-6)


@pytest.mark.parametrize(("outs", "ins"), [(0, 3), (3, 0)])
def test_a_weight_without_channels_is_refused(outs, ins):
    with pytest.raises(ValueError, match="no channels"):
        sphere_conv2d(torch.zeros(1, ins, 12), torch.zeros(outs, ins, 3, 3))


@pytest.mark.parametrize(
    "call",
    [
        lambda array: oslo_ext.reorder(array, "ring", "nested"),
        lambda array: sphere_conv2d(torch.zeros(1, 1, 12), array),
        lambda array: oslo_ext.split_patches(array, 1),
        lambda array: oslo_ext.join_patches(array, 1),
        oslo_ext.from_oslo_weight,
        oslo_ext.to_oslo_weight,
    ],
)
def test_a_numpy_array_is_refused_with_the_remedy(call):
    with pytest.raises(TypeError, match=r"torch\.as_tensor"):
        call(np.zeros((1, 1, 12)))
