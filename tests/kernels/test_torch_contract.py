"""PyTorch's machinery works on every layer as it does on nn.Conv2d."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checks import DTYPES, assert_matches, ragged
from torch import func, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import oslo_ext
import oslo_ext.ops.windows
from oslo_ext import Grid, SphereDRUNet, functional
from oslo_ext.geometry.conv.stencils import Stencil


class Padded(nn.Module):
    def forward(self, x):
        return oslo_ext.functional.sphere_pad(x, 2, corners="fill").movedim(-3, -4).flatten(-3)


LAT, LON = [90, 10, -70], [0, 72, 144, 216, 288]
TURN = torch.tensor([[0.6, 0, 0.8], [0, 1, 0], [-0.8, 0, 0.6]])


class Call(nn.Module):
    """A function as a layer."""

    def __init__(self, function, *arguments):
        super().__init__()
        self.function, self.arguments = function, arguments

    def forward(self, x):
        return self.function(x, *self.arguments)


class OnFaces(oslo_ext.FaceConv2d):
    def forward(self, x):
        faces = x.unflatten(-1, (12, 2, 2)).movedim(-3, -4)
        out = super().forward(faces.reshape(-1, 4, 2, 2))
        return out.reshape(*faces.shape[:-3], 6, 2, 2).movedim(-4, -3).flatten(-3)


# How to make each layer, and the shape of one sample.
LAYERS = {
    "conv": (lambda: oslo_ext.SphereConv2d(4, 6), (4, 48)),
    "strided": (lambda: oslo_ext.SphereConv2d(4, 6, stride=2), (4, 48)),
    "wide": (lambda: oslo_ext.SphereConv2d(4, 6, 5, groups=2, corners="fill"), (4, 48)),
    "depthwise": (lambda: oslo_ext.SphereConv2d(4, 8, groups=4), (4, 48)),
    "faces": (lambda: OnFaces(4, 6, dilation=2), (4, 48)),
    "patches": (lambda: oslo_ext.SphereConv2d(4, 6, 4, 4), (4, 192)),
    "transposed": (lambda: oslo_ext.SphereConvTranspose2d(4, 6), (4, 48)),
    "subpixel": (lambda: oslo_ext.SphereSubpixelConv2d(4, 3, bias=False), (4, 48)),
    "multi-hop": (lambda: oslo_ext.SphereMultiHopConv2d(4, 6, 2, "concat"), (4, 48)),
    "pad": (Padded, (4, 48)),
    "mean": (oslo_ext.SphereAvgPool2d, (4, 48)),
    "max": (oslo_ext.SphereMaxPool2d, (4, 48)),
    "overlapping mean": (lambda: oslo_ext.SphereAvgPool2d(3, 2), (4, 48)),
    "overlapping max": (lambda: oslo_ext.SphereMaxPool2d(3, 2), (4, 48)),
    "bilinear": (lambda: oslo_ext.SphereUpsample(mode="bilinear"), (4, 48)),
    "shuffle": (oslo_ext.SpherePixelShuffle, (4, 48)),
    "unshuffle": (oslo_ext.SpherePixelUnshuffle, (4, 48)),
    "upsample": (oslo_ext.SphereUpsample, (4, 48)),
    "to the sphere": (lambda: oslo_ext.LatLonToSphere(LAT, LON, Grid(2)), (4, 3, 5)),
    "to lat-lon": (lambda: oslo_ext.SphereToLatLon(Grid(2), LAT, LON, "conservative"), (4, 48)),
    "sample": (
        lambda: Call(functional.sphere_sample, torch.tensor(LON), torch.tensor(20)),
        (4, 48),
    ),
    "from an image": (lambda: Call(functional.equirectangular_to_healpix, 2), (4, 3, 5)),
    "to an image": (lambda: Call(functional.healpix_to_equirectangular, 3, 5), (4, 48)),
    "rotate": (lambda: Call(functional.sphere_rotate, TURN), (4, 48)),
    "bilateral": (lambda: oslo_ext.BilateralFilter(3, 1.0, 1.0), (2, 6, 7)),
    "sphere bilateral": (lambda: oslo_ext.SphereBilateralFilter(1, 1.0, 1.0), (2, 192)),
}
GPU = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
)


@pytest.fixture(params=["cpu", GPU])
def place(request):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param


@pytest.fixture(params=LAYERS)
def case(request, place):
    make, shape = LAYERS[request.param]
    return make().to(place), torch.randn(3, *shape, device=place)


def results(module, x, *rest, grad=None):
    """The output, and the gradients for the input and each parameter."""
    x = x.detach().requires_grad_()
    out = module(x, *rest)
    grad = out.detach().cos() if grad is None else grad
    return out, *torch.autograd.grad(out, [x, *module.parameters()], grad)


def assert_same(actual, expected, tolerance=1e-5):
    for one, other in zip(actual, expected, strict=True):
        assert_matches(one, other, tolerance)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(case, dtype):
    layer, x = case
    grad = layer(x).detach().to(dtype)  # with this one, no scalar's gradient cancels to nothing
    actual = results(layer.to(dtype), x.to(dtype), grad=grad)
    assert actual[0].dtype == actual[1].dtype == dtype
    expected = results(layer.double(), x.to(dtype).double(), grad=grad.double())
    assert_same(actual, expected, 0.1 if dtype.itemsize == 2 else 1e-4)


def test_any_strides_of_input_and_gradient(case):
    layer, x = case
    x = x[:1].expand_as(x)
    grad = torch.randn_like(layer(x)[:1]).expand_as(layer(x))
    expected = results(layer, x.contiguous(), grad=grad.contiguous())
    for arrange in (
        lambda t: t,
        lambda t: t.repeat_interleave(2, -1)[..., 1::2],
        lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1),
        lambda t: t.movedim(0, -1).contiguous().movedim(-1, 0),
    ):
        assert_same(results(layer, arrange(x), grad=arrange(grad)), expected)


def test_empty_and_unbatched_input(case):
    layer, x = case
    assert_matches(layer(x[0]), layer(x)[0], 1e-6)
    out, _, *gradients = results(layer, x[:0])
    assert out.shape == (0, *layer(x).shape[1:])
    assert not any(gradient.any() for gradient in gradients)


def test_copies_pickles_and_the_meta_device(case):
    layer, x = case
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), layer(x))
    assert layer(x).shape == layer.to("meta")(x.to("meta")).shape


def test_autocast(case, place):
    layer, x = case
    with torch.autocast(place, torch.bfloat16):
        actual = results(layer, x)
    convolves = any("weight" in name for name in layer.state_dict())
    assert actual[0].dtype == (torch.bfloat16 if convolves else torch.float32)
    assert all(gradient.dtype == torch.float32 for gradient in actual[1:])
    assert_same(actual, results(layer, x), 0.05)


def test_several_threads(case):
    layer, x = case
    expected = results(layer, x)
    oslo_ext.clear_plan_cache()
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(lambda _: results(layer, x), range(8)):
            assert_same(actual, expected)


def test_export_keeps_gradients(case):
    layer, x = case
    assert_same(results(torch.export.export(layer, (x,)).module(), x), results(layer, x))


def test_export_leaves_the_batch_open():
    layer, x = oslo_ext.SphereSubpixelConv2d(32, 32, bias=False), torch.randn(9, 32, 48)
    open_batch = [{0: torch.export.Dim("batch")}]
    exported = torch.export.export(layer, (x[:2],), dynamic_shapes=open_batch).module()
    torch.testing.assert_close(exported(x), layer(x))


def test_traces_without_a_graph_break(case):
    layer, x = case
    torch.compiler.reset()
    assert_same(
        results(torch.compile(layer, fullgraph=True, backend="aot_eager"), x), results(layer, x)
    )


def test_func_grad_and_vmap_are_right(case):
    layer, x = case
    gradient = func.grad(lambda x: layer(x).sin().sum())
    assert_matches(gradient(x), results(layer, x)[1], 1e-5)
    assert_matches(func.vmap(layer)(x[:, None])[:, 0], layer(x), 1e-5)
    assert_matches(func.vmap(gradient)(x[:, None])[:, 0], gradient(x), 1e-5)


def with_parameters(layer, x):
    """The layer as a function of `x` and its parameters, and those, all in float64."""
    named = {name: value.detach() for name, value in layer.double().named_parameters()}

    def call(x, *values):
        return func.functional_call(layer, dict(zip(named, values, strict=True)), (x,))

    return call, (x.double(), *named.values())


def test_forward_mode_is_the_transpose_of_the_gradient(case):
    call, primals = with_parameters(*case)
    tangents = tuple(map(torch.randn_like, primals))
    if "Bilateral" in type(case[0]).__name__:
        with pytest.raises(NotImplementedError, match="jvp"):
            func.jvp(call, primals, tangents)
        return
    for moved in [range(len(primals)), *([n] for n in range(len(primals)))]:
        some = tuple(t if n in moved else 0 * t for n, t in enumerate(tangents))
        _, expected = torch.autograd.functional.jvp(call, primals, some)
        assert_matches(func.jvp(call, primals, some)[1], expected, 1e-10)
        with torch.no_grad(), forward_ad.dual_level():
            duals = [
                forward_ad.make_dual(p, tangents[n]) if n in moved else p
                for n, p in enumerate(primals)
            ]
            assert_matches(forward_ad.unpack_dual(call(*duals)).tangent, expected, 1e-10)


def test_forward_mode_composes(case):
    if "Bilateral" in type(case[0]).__name__:
        pytest.skip("it has no forward mode")
    call, primals = with_parameters(*case)
    tangents, every = tuple(map(torch.randn_like, primals)), tuple(range(len(primals)))

    def loss(*values):
        return call(*values).sin().sum()

    def slope(*values):
        return func.jvp(loss, values, tangents)[1]

    _, expected = torch.autograd.functional.hvp(loss, primals, tangents)
    assert_same(func.grad(slope, every)(*primals), expected, 1e-9)
    assert_same(func.jvp(func.grad(loss, every), primals, tangents)[1], expected, 1e-9)
    curvature = sum((one * other).sum() for one, other in zip(expected, tangents, strict=True))
    assert_matches(func.jvp(slope, primals, tangents)[1], curvature, 1e-9)
    both = func.vmap(lambda *t: func.jvp(loss, primals, t)[1])(
        *(t.expand(2, *t.shape) for t in tangents)
    )
    assert_matches(both[1], slope(*primals), 1e-9)


def test_transforms_compile(place):
    torch.compiler.reset()
    model = SphereDRUNet(widths=(4, 8), blocks=1).to(place)
    x = torch.randn(2, 3, 48, device=place)

    def slope(x):
        return func.jvp(lambda x: model(x, 0.1), (x,), (x.cos(),))[1]

    for function in slope, func.grad(lambda x: model(x, 0.1).sin().sum()):
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        assert_matches(compiled(x), function(x), 1e-5)


def test_modes_tracers_and_lazy_tensors_reach_the_dispatcher():
    layer, x = oslo_ext.SphereConv2d(2, 3).requires_grad_(False), torch.randn(1, 2, 48)
    assert "oslo_ext.conv" in make_fx(layer)(x).code
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(x)
    assert "oslo_ext::conv" in {event.name for event in profile.events()}
    assert torch.equal(layer(torch._neg_view(x)), layer(-x))


def test_opcheck(place):
    def tensor(*shape):
        return torch.randn(shape, device=place, requires_grad=True)

    ops, fine, coarse = torch.ops.oslo_ext, Grid(2).key, Grid(1).key
    x, small, weight = tensor(2, 4, 48), tensor(2, 4, 12), tensor(4, 4, 3, 3)
    same, down = Stencil(3).key, Stencil(3, 2).key
    to_sphere, image = oslo_ext.LatLonToSphere(LAT, LON, Grid(2)), tensor(2, 4, 15)
    no_holes = torch.zeros(1, dtype=torch.int32, device=place)
    _, winners = ops.max_pool(x, down, fine, coarse, True)
    for op, *arguments in [
        (ops.conv, x, weight, tensor(4), tensor(2, 4, 48), same, fine, fine, False, True, 1),
        (ops.conv, small, weight, None, None, down, fine, coarse, True, False, 1),
        (ops.conv_weight_grad, x, small, down, fine, coarse, torch.float32, 2),
        (ops.depthwise, x, tensor(4, 1, 3, 3), tensor(4), down, fine, coarse, False),
        (ops.depthwise_grad, x, small, down, fine, coarse, torch.float32),
        (ops.pad, x, fine, 1, "fill", False),
        (ops.equirectangular, tensor(1, 4, 48), 2, 3, 5, 0.0, 360.0, -90.0, 90.0, True, False),
        (ops.regrid, x, TURN[None].to(place), fine, "bilinear", 48, False),
        (ops.regrid, image, None, to_sphere._regridding.key, "bilinear", 48, False),
        (ops.regrid_adjoint, x, x.detach(), no_holes, TURN[None].to(place), fine, "nearest", False),
        (ops.mean_pool, small, down, fine, coarse, True),
        (ops.max_pool, x, down, fine, coarse, True),
        (ops.max_pool_adjoint, small, winners, down, fine, coarse),
        (ops.bilinear, small, coarse, fine, False),
        (ops.hierarchy, x, None, "max", coarse, fine, False),
        (ops.hierarchy, small, None, "shuffle", coarse, fine, True),
        (ops.bilateral, tensor(1, 2, 5, 6), None, None, None, 1.0, 1.0, 1.0, True, "", True),
        (ops.windows, tensor(2, 10, 12), tensor(2, 10, 12), torch.float32),
        (ops.bilateral, x, None, None, None, 1.0, 1.0, 1.2, False, fine, True),
    ]:
        assert set(torch.library.opcheck(op.default, tuple(arguments)).values()) == {"SUCCESS"}


def test_inductor_compiles_the_network_once(place, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    model, grid = SphereDRUNet(widths=(4, 8), blocks=1).to(place), ragged(4, share=0.7)
    compiled = torch.compile(model, fullgraph=True)
    x = torch.randn(2, 3, grid.npix, device=place)
    assert_same(results(compiled, x, 0.1, grid), results(model, x, 0.1, grid))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(results(compiled, x + 1, 0.1, grid), results(model, x + 1, 0.1, grid))


def test_compiles_for_one_size_after_another():
    torch.compiler.reset()
    layer = nn.Sequential(oslo_ext.SphereConv2d(2, 3), oslo_ext.SphereAvgPool2d())
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for batch, nside in (2, 2), (3, 4), (4, 8):
        x = torch.randn(batch, 2, 12 * nside**2)
        assert_same(results(compiled, x), results(layer, x))
