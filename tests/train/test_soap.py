"""The optimiser."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from foredraft.ops.reference.ops import Pointwise
from foredraft.train.trainer import soap
from foredraft.train.trainer.soap import Soap


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(24, 16), (16, 24)])
def test_soap_solves_an_ill_conditioned_problem_that_adam_does_not(shape, dtype):
    def error(make_step):
        torch.manual_seed(0)
        skew = torch.linalg.qr(torch.randn(16, 16))[0] * torch.logspace(0, -2, 16)
        weight, goal = torch.nn.Parameter(torch.zeros(shape)), torch.randn(shape) / 4
        step = make_step(weight)
        for number in range(1, 201):
            miss = weight - goal
            ((miss if shape[0] > shape[1] else miss.T) @ skew).square().sum().backward()
            step(number, 0.02 * (1 - number / 201))
        return (weight - goal).norm().item()

    def adam(weight):
        optimiser = torch.optim.Adam([weight])
        return lambda _, rate: (optimiser.param_groups[0].update(lr=rate), optimiser.step(), optimiser.zero_grad())

    assert error(lambda weight: Soap([("w", weight)], Pointwise(dtype)).step) < error(adam) / 3


@pytest.mark.parametrize("wide", [False, True])
def test_blocks_learn_as_matrices_of_their_own_would(monkeypatch, wide):
    def learnt(gradients):
        weight = torch.nn.Parameter(torch.zeros_like(gradients[0]))
        optimiser = Soap([("w", weight)], Pointwise())
        for number, gradient in enumerate(gradients, 1):
            weight.grad = gradient
            optimiser.step(number, 0.01)
        return weight.detach()

    monkeypatch.setattr(soap, "_WIDEST", 5)
    gradients = torch.randn(6, 20, 12, generator=torch.Generator().manual_seed(0))
    expected = torch.cat([learnt(part) for part in gradients.chunk(3, 2)], 1)
    torch.testing.assert_close(learnt(gradients.mT).T if wide else learnt(gradients), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("blocks", [1, 3])
def test_a_released_state_with_one_whole_basis_keeps_its_momentum(monkeypatch, blocks):
    monkeypatch.setattr(soap, "_WIDEST", 12 // blocks)
    gradient = torch.randn(20, 12, generator=torch.Generator().manual_seed(0))
    basis = torch.linalg.eigh(covariance := gradient.T @ gradient).eigenvectors
    saved = {"w.mean": gradient @ basis, "w.square": (gradient @ basis) ** 2, "w.basis": basis}
    optimiser = Soap([("w", torch.nn.Parameter(gradient))], Pointwise())
    optimiser.load((saved | {"w.covariance": covariance}).__getitem__)
    state = optimiser.state
    torch.testing.assert_close(torch.cat(list(state["w.mean"] @ state["w.basis"].mT), 1), gradient)
    torch.testing.assert_close(state["w.square"].sum(), gradient.square().sum())
    first = state["w.basis"][0] @ state["w.covariance"][0] @ state["w.basis"][0].T
    torch.testing.assert_close(first, covariance[: 12 // blocks, : 12 // blocks])


def test_the_work_for_each_weight_stops_growing_with_the_width():
    def flops(width):
        weight = torch.nn.Parameter(torch.empty(width, 2 * width, device="meta"))
        weight.grad = torch.empty_like(weight)
        with FlopCounterMode(display=False) as counter:
            Soap([("w", weight)], Pointwise()).step(100, 0.01)
        return counter.get_total_flops() / weight.numel()

    assert flops(512) < flops(1024) == flops(2048) == flops(4096)
