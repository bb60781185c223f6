"""What only the CUDA back end has: pipelines, streams, graphs and very large tensors."""

import pytest
import torch
from checks import assert_matches, conv_tolerance

from oslo_ext import (
    Grid,
    SphereDRUNet,
    choose_conv_kernel,
    clear_plan_cache,
    conv_kernel,
    reference,
)
from oslo_ext.functional import sphere_avg_pool2d, sphere_conv2d
from oslo_ext.ops import native
from oslo_ext.ops.conv import kernel_choice

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")


@pytest.fixture
def hopper(device):
    if native.backend(device) != "cuda" or "hopper" not in kernel_choice.cuda_kernels(device):
        pytest.skip("no Hopper GPU")
    return device


@pytest.mark.parametrize("pipeline", ["32:2:2", "32:3:9", "16:2:3", "16:5:12"])
def test_hopper_pipelines(hopper, pipeline):
    x, weight = torch.randn(1, 72, 768).bfloat16(), torch.randn(16, 72, 3, 3).bfloat16()
    with conv_kernel(f"hopper:{pipeline}"):
        out = sphere_conv2d(x.to(hopper), weight.to(hopper))
    assert_matches(out, reference.sphere_conv2d(x.double(), weight.double()), 1e-2)


def test_a_pipeline_that_does_not_fit_is_refused(hopper):
    x, weight = torch.randn(1, 8, 12, device=hopper), torch.randn(8, 8, 3, 3, device=hopper)
    with conv_kernel("hopper:32:5:9"), pytest.raises(ValueError, match="shared memory"):
        sphere_conv2d(x, weight)


def test_the_choice_names_mma_for_what_the_hopper_kernels_leave_out(hopper):
    with conv_kernel("hopper"):
        assert choose_conv_kernel(hopper, torch.float16, "weight gradient").kernel == "hopper"
        assert choose_conv_kernel(hopper, torch.float32, "weight gradient").kernel == "mma"
        assert choose_conv_kernel(hopper, torch.float16, "sparse convolution").kernel == "mma"


def test_float32_follows_torchs_tf32_setting(device):
    if native.backend(device) != "cuda":
        pytest.skip("TF32 is a matter for GPUs")
    x, weight = torch.randn(1, 8, 48), torch.randn(8, 8, 3, 3)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert "TF32" in choose_conv_kernel(device, torch.float32).reason
        out = sphere_conv2d(x.to(device), weight.to(device))
    assert_matches(out, reference.sphere_conv2d(x.double(), weight.double()), 1e-6)
    assert (
        choose_conv_kernel(device, torch.float32).kernel == kernel_choice.cuda_kernels(device)[-1]
    )


def loss_and_gradients(model, x):
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        loss = sphere_avg_pool2d(model(x, 0.1)).float().square().mean()
    return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]


@needs_gpu
def test_a_side_stream_and_a_graph_give_the_same_bits():
    model = SphereDRUNet(widths=(16, 72), blocks=1).cuda()
    x, later = torch.randn(2, 2, 3, 12 * 32**2, device="cuda")
    expected = loss_and_gradients(model, later)

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would run before the copy
        on_side = loss_and_gradients(model, x.clone().copy_(later))
    stream.synchronize()
    assert all(map(torch.equal, on_side, expected))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = loss_and_gradients(model, x)
    clear_plan_cache()
    torch.cuda.empty_cache()
    x.copy_(later)
    graph.replay()
    assert all(map(torch.equal, replayed, expected))


@needs_gpu
@pytest.mark.parametrize("kernel", kernel_choice.CUDA_KERNELS)
def test_past_two_to_the_31_elements(kernel):
    device, grid = torch.device("cuda"), Grid(1024)
    if torch.cuda.mem_get_info()[0] < 24e9 or kernel not in kernel_choice.cuda_kernels(device):
        pytest.skip("needs 24 GB of GPU memory, and this kernel")
    x = torch.randn(3, grid.npix, 64, device=device, dtype=torch.bfloat16).mT.requires_grad_()
    weight = (torch.randn(64, 64, 3, 3, device=device) / 24).bfloat16().requires_grad_()
    grad = torch.zeros_like(x)
    grad[2].normal_()

    def last_sample(x, grad):
        out = sphere_conv2d(x, weight)
        grad_x, grad_weight = torch.autograd.grad(out, (x, weight), grad)
        return (
            out[-1, :, -4096:],
            sphere_avg_pool2d(out)[-1, :, -4096:],
            grad_x[-1, :, -4096:],
            grad_weight,
        )

    with conv_kernel(kernel):
        for large, small in zip(last_sample(x, grad), last_sample(x[2:], grad[2:]), strict=True):
            assert_matches(large, small, conv_tolerance(device, torch.bfloat16))


@needs_gpu
def test_mixed_devices_are_refused():
    with pytest.raises(RuntimeError, match=r"cuda.*cpu.*\.to\(\)"):
        sphere_conv2d(torch.randn(1, 2, 12, device="cuda"), torch.randn(2, 2, 3, 3))


@needs_gpu
def test_reduce_overhead_mode_from_a_cold_plan_cache():
    model = SphereDRUNet(widths=(8, 16), blocks=1).cuda()
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    clear_plan_cache()
    for x in torch.randn(4, 2, 3, 768, device="cuda"):
        torch.compiler.cudagraph_mark_step_begin()
        actual = [result.clone() for result in loss_and_gradients(compiled, x)]
        for one, other in zip(actual, loss_and_gradients(model, x), strict=True):
            assert_matches(one, other, 0.05)
