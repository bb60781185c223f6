import pytest
import torch

from oslo_ext.training.muon import Muon, orthogonalised


@pytest.mark.parametrize("shape", [(8, 72), (40, 6)])
def test_singular_values_come_near_one_and_singular_vectors_stay(shape):
    matrices = torch.randn(3, *shape) * torch.tensor([1e-6, 1, 1e4])[:, None, None]
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    values = left.mT @ orthogonalised(matrices) @ right.mT
    diagonal = values.diagonal(dim1=1, dim2=2)
    assert ((diagonal > 0.6) & (diagonal < 1.25)).all()
    torch.testing.assert_close(values, diagonal.diag_embed(), rtol=0, atol=1e-3)


def test_updates_are_those_of_torchs_own_on_matrices():
    ours = [torch.randn(6, 4, 3, 3, requires_grad=True) for _ in range(2)]
    start = ours[1].detach().flatten(1).clone()
    theirs = start.clone().requires_grad_()
    optimizer = Muon(ours, torch.tensor(0.01), 0.9, 0.1)
    reference = torch.optim.Muon([theirs], 0.01, 0.1, 0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        for weight in ours:
            weight.grad = torch.randn_like(weight)
        theirs.grad = ours[1].grad.flatten(1).clone()
        optimizer.step()
        reference.step()
    # torch's own works in bfloat16.
    assert (ours[1].flatten(1) - theirs).norm() < 0.05 * (theirs - start).norm()


def test_a_gradient_that_is_not_finite_changes_nothing():
    weight = torch.ones(4, 4, requires_grad=True)
    optimizer = Muon([weight], torch.tensor(0.01), 0.9, 0.1)
    weight.grad, optimizer.found_inf = torch.full((4, 4), torch.nan), torch.tensor(1.0)
    optimizer.step()
    assert (weight == 1).all()
    assert (optimizer.state[weight]["momentum"] == 0).all()
