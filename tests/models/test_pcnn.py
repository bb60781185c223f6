import math

import pytest
import torch
from checks import assert_matches

from oslo_ext import PCNN, SRCNN
from oslo_ext.models import srcnn
from oslo_ext.ops.windows import windows
from oslo_ext.reference.srcnn import srcnn_correction


def scrambled(model):
    """A new network's last layer is zero, which would hide all the others."""
    for module in model.modules():
        if isinstance(module, SRCNN):
            torch.nn.init.normal_(module.tail.weight, std=0.05)
            torch.nn.init.normal_(module.head.bias, std=0.3)
    return model


def layers_of(model):
    layers = (model.head, *model.body, model.tail)
    return [(one.weight.double(), one.bias.double()) for one in layers]


@pytest.mark.parametrize(
    ("layers", "sizes"), [(3, [9, 5, 5]), (4, [9, 5, 3, 5]), (5, [9, 5, 3, 3, 5])]
)
def test_layers_are_the_papers(layers, sizes):
    model = SRCNN(layers)
    convolutions = [model.head, *model.body, model.tail]
    assert [layer.kernel_size[0] for layer in convolutions] == sizes
    assert [layer.out_channels for layer in convolutions] == [64, *[32] * (layers - 2), 1]


@pytest.mark.parametrize("shape", [(2, 1, 11, 19), (1, 1, 3, 70), (1, 1, 1, 1)])
@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_correction_matches_the_reference(device, shape, with_gradients):
    model = scrambled(SRCNN(4))
    estimate = torch.randn(shape) * 3 + 1000 * (torch.rand(shape) > 0.7)
    noisy = (estimate + torch.randn(shape)).masked_fill(torch.rand(shape) > 0.8, math.nan)
    residual = (noisy - estimate).double()
    expected = 0.1 * srcnn_correction(layers_of(model), estimate.double(), residual)
    with torch.set_grad_enabled(with_gradients):
        actual = model.to(device).correct(estimate.to(device), noisy.to(device)).cpu() - estimate
    assert_matches(actual, expected, 1e-2 if device.type == "cuda" else 2e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_windows_in_other_dtypes(device, dtype):
    estimate, residual = torch.randn(2, 2, 11, 27, device=device)
    estimate[0, 5, 5] = residual[1, 4, 6] = math.nan
    maps = [estimate.requires_grad_(), residual.requires_grad_()]
    actual, expected = windows(*maps, dtype), windows(*maps, torch.float32)
    assert_matches(actual, expected, 4e-3)
    grad = torch.randn_like(actual)
    gradients = torch.autograd.grad(actual, maps, grad)
    for one, other in zip(
        gradients, torch.autograd.grad(expected, maps, grad.float()), strict=True
    ):
        assert_matches(one, other, 1e-5)


@pytest.mark.parametrize("shape", [(2, 1, 11, 19), (1, 1, 3, 70), (1, 1, 1, 1)])
def test_the_gradients_of_a_correction_match_the_reference(device, shape):
    model, grad = scrambled(SRCNN(3)), torch.randn(shape)
    estimate = torch.randn(shape) * 3 + 1000 * (torch.rand(shape) > 0.7)
    noisy = (estimate + torch.randn(shape)).masked_fill(torch.rand(shape) > 0.8, math.nan)
    wide = [one.double().requires_grad_() for one in (estimate, noisy)]
    correction = srcnn_correction(layers_of(model), wide[0], wide[1] - wide[0])
    expected = torch.autograd.grad(wide[0] + 0.1 * correction, wide, grad.double())
    ours = [one.to(device).requires_grad_() for one in (estimate, noisy)]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual = torch.autograd.grad(model.to(device).correct(*ours), ours, grad.to(device))
    for one, other in zip(actual, expected, strict=True):
        assert_matches(one, other, 2e-3)


def test_the_inputs_gradient_predicts_a_small_change():
    model, sigma = PCNN.pretrained(), torch.tensor(2.0, requires_grad=True)
    holes = torch.rand(1, 1, 14, 17) > 0.85
    depth = (torch.randn(holes.shape).double() * 2 + 500).masked_fill(holes, math.nan)
    weights = torch.randn(holes.shape)

    def score(depth, sigma):
        return (model(depth, sigma) * weights)[~holes].sum()

    by_depth, by_sigma = torch.autograd.grad(score(depth.requires_grad_(), sigma), [depth, sigma])
    assert not by_depth[holes].any()
    with torch.no_grad():
        nudge = 0.002 * by_depth.sign()
        change = score(depth + nudge, sigma + 0.002) - score(depth - nudge, sigma - 0.002)
    assert_matches(change / 2, (by_depth * nudge).sum() + 0.002 * by_sigma, 0.05)


@pytest.mark.parametrize("pairing", [(3, 3), (3, 5), (5, 3), (5, 5)])
def test_only_the_second_network_learns(pairing):
    model, depth = scrambled(PCNN(*pairing)), torch.randn(2, 1, 9, 12)
    out = model(depth, torch.tensor([1.0, 2.0]))
    assert out.shape == depth.shape
    out.square().sum().backward()
    assert all(one.grad is None for one in model.first.parameters())
    assert all(one.grad.any() for one in model.second.parameters())


@torch.no_grad()
def test_unit_and_offset_do_not_matter():
    model, depth = scrambled(PCNN()), torch.randn(1, 1, 20, 20, dtype=torch.float64)
    assert_matches((model(depth * 250 + 1e9, 250) - 1e9) / 250, model(depth), 1e-4)


@torch.no_grad()
@pytest.mark.parametrize("model", [SRCNN(4), PCNN(3, 5), PCNN(5, 3, bilateral=False)])
@pytest.mark.parametrize("shape", [(1, 1, 5, 40), (2, 1, 37, 25), (1, 1, 16, 1)])
def test_tiles_give_the_whole_images_result(model, shape, monkeypatch):
    depth = torch.randn(shape).masked_fill(torch.rand(shape) > 0.7, math.nan)
    whole = scrambled(model).denoise(depth)
    assert torch.equal(whole.isnan(), depth.isnan())
    monkeypatch.setitem(srcnn._TILE_SIDE, "cpu", 9)
    torch.testing.assert_close(model.denoise(depth), whole, rtol=0, atol=1e-4, equal_nan=True)


@torch.no_grad()
@pytest.mark.parametrize("height", [5, 70])
def test_float16_is_close_to_float32(device, height):
    model, noisy = PCNN.pretrained().to(device), torch.randn(1, 1, height, 21, device=device)
    with torch.autocast(device.type, torch.float16):
        narrow = model.denoise(noisy)
    torch.testing.assert_close(narrow, model.denoise(noisy), rtol=0, atol=5e-3)


@torch.no_grad()
def test_an_empty_batch_stays_empty():
    assert SRCNN(4)(torch.randn(0, 1, 8, 7)).shape == (0, 1, 8, 7)


def test_weights_survive_a_file(tmp_path):
    model, depth = scrambled(PCNN(3, 4, bilateral=False)), torch.randn(1, 1, 9, 9)
    model.save(tmp_path / "model.safetensors")
    loaded = PCNN.load(tmp_path / "model.safetensors")
    assert torch.equal(loaded(depth), model(depth))
    assert not any(one.requires_grad for one in loaded.first.parameters())


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="at least 3 layers"):
        PCNN(2, 3)
    with pytest.raises(ValueError, match="batch, 1, height, width"):
        SRCNN()(torch.zeros(4, 4))
    with pytest.raises(ValueError, match="positive"):
        SRCNN()(torch.zeros(1, 1, 4, 4), 0)
