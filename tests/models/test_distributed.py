"""DistributedDataParallel on the layers, in two processes."""

import os

import torch
from processes import exit_codes
from torch import distributed, nn

import oslo_ext
from oslo_ext import Grid


class Network(nn.Module):
    """Each kind of layer that has parameters."""

    def __init__(self):
        super().__init__()
        self.denoiser = oslo_ext.SphereDRUNet(widths=(4, 8), blocks=1)
        self.layers = nn.Sequential(
            oslo_ext.SphereConv2d(3, 4, 5, stride=2),
            oslo_ext.SphereConv2d(4, 4, groups=4),
            oslo_ext.SphereMultiHopConv2d(4, 4, 2),
            oslo_ext.SphereConvTranspose2d(4, 4, 2),
            oslo_ext.SphereMaxPool2d(),
            oslo_ext.SphereSubpixelConv2d(4, 2),
        )
        self.faces = oslo_ext.FaceConv2d(2, 2, 3)

    def forward(self, x):
        x = self.layers(self.denoiser(x, 0.1))
        return self.faces(x.reshape(len(x), 2, 12, 4, 4).transpose(1, 2))


def trained(model, batch):
    """The second step is the first with DDP's final buckets."""
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        (model(batch) - 1).square().mean().backward()
        optimizer.step()
    return [(parameter.detach(), parameter.grad) for parameter in model.parameters()]


def start(seed):
    torch.manual_seed(0)
    batch = torch.randn(4, 3, Grid(4).npix, dtype=torch.float64)
    torch.manual_seed(seed)
    return Network().double(), batch


def take_part(rank, folder):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model, batch = start(rank)  # DDP gives both the first one's weights
    result = trained(nn.parallel.DistributedDataParallel(model), batch.chunk(2)[rank])
    torch.save(result, folder / f"{rank}.pt")
    distributed.destroy_process_group()


def test_two_processes_with_half_a_batch_each_train_as_one_does(tmp_path):
    assert exit_codes(take_part, (0, tmp_path), (1, tmp_path)) == [0, 0]
    expected = trained(*start(0))
    assert all(gradient.any() for _, gradient in expected)
    for rank in 0, 1:
        result = torch.load(tmp_path / f"{rank}.pt", weights_only=True)
        torch.testing.assert_close(result, expected, rtol=1e-9, atol=1e-12)
