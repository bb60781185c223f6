"""SphereDRUNet, and the weights that users bring."""

import sys
import types

import pytest
import safetensors.torch
import torch
from checks import assert_matches, ragged
from torch import nn

from oslo_ext import Grid, SphereDRUNet, reorder
from oslo_ext.layers.base import SphereLayer
from oslo_ext.layers.conv import SphereConv2d
from oslo_ext.models.planar import load_denoiser
from oslo_ext.ops import recycling


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.res = nn.Sequential(conv(width, width), nn.ReLU(), conv(width, width))

    def forward(self, x):
        return x + self.res(x)


def conv(ins, outs):
    return nn.Conv2d(ins, outs, 3, padding=1, bias=False)


class PlanarDRUNet(nn.Module):
    """With the published network's names and, at width 64, its shapes."""

    def __init__(self, channels, width=4):
        super().__init__()
        self.m_head, self.m_tail = conv(channels + 1, width), conv(width, channels)
        for scale in 1, 2, 3:
            down = nn.Conv2d(width, 2 * width, 2, 2, bias=False)
            up = nn.ConvTranspose2d(2 * width, width, 2, 2, bias=False)
            self.add_module(f"m_down{scale}", nn.Sequential(*map(Block, [width] * 4), down))
            self.add_module(f"m_up{scale}", nn.Sequential(up, *map(Block, [width] * 4)))
            width *= 2
        self.m_body = nn.Sequential(*map(Block, [width] * 4))

    def forward(self, x):
        first = self.m_head(x)
        second = self.m_down1(first)
        third = self.m_down2(second)
        fourth = self.m_down3(third)
        x = self.m_up3(self.m_body(fourth) + fourth)
        return self.m_tail(self.m_up1(self.m_up2(x + third) + second) + first)


def small(scale_kernel=3):
    return SphereDRUNet(widths=(4, 6, 8), blocks=1, scale_kernel=scale_kernel).double()


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_the_sizes_of_the_papers_network_and_the_published_one():
    with torch.device("meta"):
        assert count(SphereDRUNet()) == 39_006_144
        assert count(SphereDRUNet.from_planar(PlanarDRUNet(3, 64).state_dict())) == 32_640_960


@pytest.mark.parametrize("channels", [1, 3])
def test_from_planar_on_a_patch_is_the_planar_network(channels):
    planar, grid = PlanarDRUNet(channels), Grid.patch(64, 32, 9)
    _, x, y = grid.places()
    image = torch.randn(2, channels, 32, 32)
    expected = planar(torch.cat([image, torch.full((2, 1, 32, 32), 0.2)], 1))
    actual = SphereDRUNet.from_planar(planar.state_dict())(image[..., y % 32, x % 32], 0.2, grid)
    assert_matches(actual, expected[..., y % 32, x % 32], 1e-4)


@pytest.mark.parametrize("scale_kernel", [2, 3])
def test_part_of_the_sky_is_the_whole_masked_after_every_layer(scale_kernel):
    model, grid = small(scale_kernel), ragged(8, share=0.15)
    x = torch.randn(1, 3, grid.npix, dtype=torch.float64, requires_grad=True)
    actual = model(x, 0.1, grid)

    masks = {}
    for scale in grid, grid.coarser(), grid.coarser().coarser():
        npix = 12 * scale.nside**2
        masks[npix] = torch.zeros(npix, dtype=torch.float64).index_fill(0, scale.pixels, 1)
    for layer in model.modules():
        if isinstance(layer, SphereLayer):
            layer.register_forward_hook(lambda _, __, out: out * masks[out.shape[-1]])
    whole = x.new_zeros(1, 3, 768).index_copy(2, grid.pixels, x)
    expected = model(whole, 0.1 * masks[768][None, None])[..., grid.pixels]
    assert_matches(actual, expected, 1e-12)
    ours, exact = (
        torch.autograd.grad(out.sin().sum(), [x, *model.parameters()]) for out in (actual, expected)
    )
    for one, other in zip(ours, exact, strict=True):
        assert_matches(one, other, 1e-12)


def test_a_quarter_turn_commutes():
    def turned(x):
        return x.unflatten(2, (3, 4, -1)).roll(1, 3).flatten(2)

    model, x = small(), torch.randn(1, 3, 768, dtype=torch.float64)
    assert_matches(model(turned(x), 0.1), turned(model(x, 0.1)), 1e-12)


@pytest.mark.parametrize("order", ["ring", "xy"])
def test_the_order_does_not_matter(order):
    model, x = small(), torch.randn(1, 3, 768, dtype=torch.float64)
    actual = model(reorder(x, "nested", order), 0.1, Grid(8, order))
    assert_matches(actual, reorder(model(x, 0.1), "nested", order), 1e-12)


def test_sigma_as_a_number_for_each_sample_or_as_a_map():
    model, x = small(), torch.randn(2, 3, 192, dtype=torch.float64)
    expected = torch.stack([model(x[0], 0.25), model(x[1], 0.5)])
    sigma = torch.tensor([0.25, 0.5])
    for form in sigma, sigma[:, None].expand(2, 192), sigma[:, None, None].expand(2, 1, 192):
        assert_matches(model(x, form), expected, 1e-12)
    with pytest.raises(ValueError, match="sigma must be"):
        model(x, torch.ones(3))
    with pytest.raises(ValueError, match="multiple of 4"):
        model(x[..., :48], 0.1)


def test_every_kind_of_weight_file_loads(tmp_path, monkeypatch):
    planar = PlanarDRUNet(3).state_dict()
    model = SphereDRUNet.from_planar(planar)
    model.save(tmp_path / "ours.safetensors")
    safetensors.torch.save_file(planar, tmp_path / "planar.safetensors")
    torch.save(planar, tmp_path / "drunet_color.pth")
    hub = types.SimpleNamespace(hf_hub_download=lambda _, name: tmp_path / name)
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    for source in [*tmp_path.iterdir(), "drunet"]:
        loaded = load_denoiser(source)
        assert loaded.config == model.config
        assert all(map(torch.equal, loaded.parameters(), model.parameters()))


def test_bad_weight_files_are_refused(tmp_path):
    torch.save(PlanarDRUNet(1), tmp_path / "objects.pth")
    torch.save(conv(1, 1).state_dict(), tmp_path / "other.pth")
    small().save(tmp_path / "whole.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "whole.safetensors").read_bytes()[:-9])
    for name, message in (
        ("objects.pth", "tensors alone"),
        ("other.pth", "m_head"),
        ("cut.safetensors", "whole"),
    ):
        with pytest.raises(ValueError, match=message):
            load_denoiser(tmp_path / name)


def test_fused_stages_have_the_derivatives_of_their_layers():
    model = SphereDRUNet(widths=(3, 4), blocks=2).double()
    model.body[0].first.weight.requires_grad_(False)
    x = torch.randn(2, 3, 48, dtype=torch.float64, requires_grad=True)
    trained = [x, *(parameter for parameter in model.parameters() if parameter.requires_grad)]

    def derivatives():
        first = torch.autograd.grad(model(x, 0.1).sin().sum(), trained, create_graph=True)
        second = torch.autograd.grad(sum(grad.square().sum() for grad in first), trained)
        each = torch.func.vmap(torch.func.grad(lambda x: model(x, 0.1).sin().sum()))(x)
        return *first, *second, each

    fused, called = derivatives(), []
    for name, layer in model.named_modules():
        if name.endswith("second"):
            layer.register_forward_hook(lambda *_: called.append(1))
    for one, other in zip(fused, derivatives(), strict=True):
        assert_matches(one, other, 1e-12)
    assert len(called) == 2 * 6


def test_inference_in_reused_memory_equals_training_and_spares_what_a_hook_keeps(monkeypatch):
    monkeypatch.setattr(recycling, "SMALLEST_BYTES", 0)
    model, x, kept = SphereDRUNet(3, (4, 8), 2), torch.randn(1, 3, 192), []
    model.encoders[0][0].first.register_forward_hook(lambda *args: kept.append(args[2]))
    expected = model(x, 0.1)
    with torch.no_grad():
        out = model(x, 0.1)
    assert torch.equal(out, expected) and torch.equal(*kept)
    assert out.untyped_storage().resizable()


@pytest.mark.parametrize("scale_kernel", [2, 3])
def test_what_any_one_hook_keeps_is_never_overwritten(scale_kernel):
    model, kept = SphereDRUNet(3, (4, 4, 4), 1, scale_kernel), []
    for module in model.modules():
        hook = module.register_forward_hook(lambda *args: kept.append((args[2], args[2].clone())))
        with torch.no_grad():
            model(torch.randn(1, 3, 192), 0.1)
        hook.remove()
    assert len(kept) > 20 and all(torch.equal(*pair) for pair in kept)


@pytest.mark.parametrize("change", ["block", "layer", "class", "dilation", "corners"])
def test_a_changed_block_is_trained_as_it_is_run(change, monkeypatch):
    model, x = SphereDRUNet(3, (4, 8), 1), torch.randn(1, 3, 192)
    block, unchanged = model.body[0], model(x, 0.1)
    if change == "dilation":
        block.first = SphereConv2d(8, 8, dilation=2, bias=False)
    elif change == "corners":
        block.first.corners = "fill"
    else:
        owner = {"block": block, "layer": block.first, "class": type(block)}[change]
        forward = owner.forward
        monkeypatch.setattr(owner, "forward", lambda *args, **more: 2 * forward(*args, **more))
    with torch.no_grad():
        expected = model(x, 0.1)
    assert not torch.equal(expected, unchanged)
    assert torch.equal(model(x, 0.1), expected)


def test_weights_that_are_not_finite_are_neither_saved_nor_loaded(tmp_path):
    model, planar = small(), PlanarDRUNet(3).state_dict()
    model.tail.weight.data[0, 0] = 1e6
    with pytest.raises(ValueError, match=r"tail\.weight.*not finite"):
        model.save(tmp_path / "half.safetensors", torch.float16)
    assert not list(tmp_path.iterdir())
    planar["m_tail.weight"][0, 0] = torch.nan
    torch.save(planar, tmp_path / "planar.pth")
    with pytest.raises(ValueError, match="not finite"):
        load_denoiser(tmp_path / "planar.pth")


def test_a_folder_is_not_taken_for_weights(tmp_path):
    for load in SphereDRUNet.load, load_denoiser:
        with pytest.raises(ValueError, match="is a folder"):
            load(tmp_path)
