"""The tools around a model: exported programs, ONNX, FLOP counts and checkpoints."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from checks import assert_matches, ragged
from samples import ENVIRONMENT
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import oslo_ext
from oslo_ext import Grid, SphereConv2d, SphereConvTranspose2d, functional


class EveryWindow(nn.Module):
    def __init__(self, grid):
        super().__init__()
        self.grid, coarse = grid, grid.coarser()
        self.layers = nn.ModuleList(
            [
                SphereConv2d(4, 4, grid=grid),
                SphereConv2d(4, 4, 5, 2, groups=2, corners="fill", grid=grid),
                SphereConv2d(4, 8, 3, dilation=2, groups=4, grid=grid),
                SphereConv2d(4, 4, 4, 4, grid=grid),
                SphereConvTranspose2d(4, 2, 3, 1, corners="fill", grid=grid),
                oslo_ext.SphereAvgPool2d(grid=grid),
                oslo_ext.SphereAvgPool2d(3, 2, count_include_pad=False, grid=grid),
                oslo_ext.SphereMaxPool2d(grid=grid),
            ]
        )
        self.ups = nn.ModuleList(
            [
                SphereConvTranspose2d(4, 2, grid=grid),
                oslo_ext.SphereSubpixelConv2d(4, 2, bias=False, grid=grid),
                oslo_ext.SpherePixelShuffle(grid=grid),
                oslo_ext.SphereUpsample(grid=grid),
                oslo_ext.SphereUpsample(mode="bilinear", grid=grid),
            ]
        )
        self.faces = oslo_ext.FaceConv2d(4, 2, 3, 2) if grid.is_whole else None
        self.keep = coarse

    def forward(self, x):
        pooled, winners = functional.sphere_max_pool2d(
            x, self.grid, kernel_size=3, stride=2, return_indices=True
        )
        outputs = [pooled, winners.float(), *(layer(x) for layer in self.layers)]
        outputs += [layer(pooled) for layer in self.ups]
        outputs += [self.layers[0](x, residual=x, relu=True)]
        outputs += [functional.sphere_pad(x, 1, self.grid, corners="fill")]
        if self.faces is not None:
            faces = oslo_ext.reorder(x, "nested", "pad_xy").unflatten(2, (12, 4, 4))
            outputs.append(self.faces(faces.transpose(1, 2)))
        return tuple(outputs)


def onnx_outputs(model, x, path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    open_batch = [{0: torch.export.Dim("batch")}]
    torch.onnx.export(model.eval(), (x[:2],), path, dynamic_shapes=open_batch, verbose=False)
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return map(torch.from_numpy, session.run(None, {session.get_inputs()[0].name: x.numpy()}))


@pytest.mark.parametrize("whole", [True, False], ids=["whole", "ragged"])
def test_onnx_gives_the_same_numbers(whole, tmp_path):
    grid = Grid(4) if whole else ragged(32, share=0.05)
    model, x = EveryWindow(grid), torch.randn(3, 4, grid.npix)
    for actual, expected in zip(onnx_outputs(model, x, tmp_path / "m.onnx"), model(x), strict=True):
        assert_matches(actual, expected, 1e-5)


def test_onnx_export_works_in_inference_mode(tmp_path):
    layer, x = SphereConv2d(2, 3), torch.randn(3, 2, 48)
    with torch.inference_mode():
        (actual,) = onnx_outputs(layer, x, tmp_path / "m.onnx")
    assert_matches(actual, layer(x), 1e-5)


def test_a_mode_takes_tensors_that_were_made_in_inference_mode():
    with torch.inference_mode():
        x = torch.randn(1, 2, 48)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        SphereConv2d(2, 3)(x)
    assert counter.get_total_flops() == 2 * 48 * 2 * 3 * 9


def test_onnx_refuses_other_ops_by_name(tmp_path):
    layer = oslo_ext.SphereBilateralFilter(1, 1.0, 1.0)
    with pytest.raises(Exception, match="bilateral cannot be exported to ONNX"):
        onnx_outputs(layer, torch.randn(3, 2, 192), tmp_path / "m.onnx")


LOAD = """
import oslo_ext
import torch

checkpoint = torch.load("checkpoint.pt", weights_only=True)
compiled = torch._inductor.aoti_load_package("aot.pt2")
for program in torch.export.load("exported.pt2").module(), compiled:
    torch.testing.assert_close(program(checkpoint["x"]), checkpoint["out"])
print(checkpoint["grids"][0], checkpoint["grids"][1].pixels.tolist())
"""


def test_a_new_process_loads_programs_and_grids_after_a_plain_import(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    layers = SphereConv2d(2, 4), oslo_ext.SphereMaxPool2d(3, 2), SphereConv2d(4, 4, groups=4)
    model, x = nn.Sequential(*layers, oslo_ext.SphereUpsample()), torch.randn(2, 2, 192)
    exported = torch.export.export(model.requires_grad_(False), (x,))
    torch.export.save(exported, tmp_path / "exported.pt2")
    torch._inductor.aoti_compile_and_package(exported, package_path=str(tmp_path / "aot.pt2"))
    grids = Grid(6, "ring"), Grid(4, pixels=np.array([9, 3]))
    torch.save({"x": x, "out": model(x), "grids": grids}, tmp_path / "checkpoint.pt")
    printed = subprocess.check_output(
        [sys.executable, "-c", LOAD], cwd=tmp_path, env=ENVIRONMENT, text=True
    )
    assert printed == "Grid(6, 'ring') [9, 3]\n"


def flops(layer, x):
    with FlopCounterMode(display=False) as forward:
        out = layer(x.requires_grad_())
    with FlopCounterMode(display=False) as backward:
        out.sum().backward()
    return forward.get_total_flops(), backward.get_total_flops()


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (SphereConv2d, nn.Conv2d, {}),
        (SphereConv2d, nn.Conv2d, {"stride": 2, "groups": 2}),
        (SphereConv2d, nn.Conv2d, {"groups": 4}),
        (SphereConvTranspose2d, nn.ConvTranspose2d, {"stride": 2, "output_padding": 1}),
    ],
)
def test_flops_are_counted_as_on_a_plane(ours, theirs, options):
    planar, _ = flops(theirs(4, 8, 3, padding=1, **options), torch.randn(6 * 12, 4, 4, 4))
    for shape in (6, 4, 192), (2, 4, 3, 192):
        assert flops(ours(4, 8, 3, **options), torch.randn(shape)) == (planar, 2 * planar)


WITHOUT_PRIVATE_NAMES = """
import torch

for name in "_dispatch_tls_local_include_set", "_cuda_getCurrentRawStream":
    vars(torch._C).pop(name, None)
del torch._foreach_mul_
import oslo_ext
from oslo_ext.torch_internals import for_each, is_watched

assert is_watched(())
x, weight = (torch.randn(shape).double().requires_grad_() for shape in ((1, 2, 48), (2, 2, 3, 3)))
assert torch.autograd.gradcheck(oslo_ext.functional.sphere_conv2d, (x, weight), fast_mode=True)
for_each("mul_", tensors := [torch.ones(1), torch.ones(1)], torch.tensor(3.0))
print(*map(float, tensors))
"""


def test_a_torch_without_its_private_names_still_serves():
    command = [sys.executable, "-c", WITHOUT_PRIVATE_NAMES]
    assert subprocess.check_output(command, env=ENVIRONMENT, text=True) == "3.0 3.0\n"
