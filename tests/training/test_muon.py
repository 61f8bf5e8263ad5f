import pytest
import torch

from training.muon import MOMENTUM, Muon, orthogonalize_newton_schulz


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_muon_matches_torch_with_stacked_matrices(dtype):
    torch.manual_seed(0)
    shapes = [(48, 16), (48, 16), (16, 48), (24, 24), (24, 24), (24, 24)]
    initial_weights = [torch.randn(shape) for shape in shapes]
    reference_weights = [weight.clone() for weight in initial_weights]
    weights = [*(weight.clone() for weight in initial_weights[:3]), torch.cat(initial_weights[3:])]
    reference = torch.optim.Muon(reference_weights, lr=0.02, weight_decay=0.1, momentum=MOMENTUM)
    muon = Muon(
        [{"params": weights[:3]}, {"params": weights[3:], "stacked": True}], 0.02, 0.1, dtype
    )
    for _ in range(5):
        gradients = [torch.randn(shape) * 10**-index for index, shape in enumerate(shapes)]
        for weight, gradient in zip(reference_weights, gradients, strict=True):
            weight.grad = gradient.clone()
        for weight, gradient in zip(
            weights, [*gradients[:3], torch.cat(gradients[3:])], strict=True
        ):
            weight.grad = gradient.clone()
        reference.step()
        muon.step()
    for initial, actual, expected in zip(
        initial_weights, [*weights[:3], *weights[3].chunk(3)], reference_weights, strict=True
    ):
        decayed = initial * (1 - 0.02 * 0.1) ** 5
        # The tolerance is wide because torch orthogonalizes in bfloat16.
        assert (actual - expected).norm() < 0.05 * (expected - decayed).norm()


def test_muon_updates_each_expert_separately():
    experts, gradient = torch.randn(2, 3, 24, 16)
    separate_matrices = [matrix.clone() for matrix in experts]
    for weight, part in zip([experts, *separate_matrices], [gradient, *gradient], strict=True):
        weight.grad = part.clone()
    Muon([experts, *separate_matrices], 0.02, 0.1, torch.float32).step()
    torch.testing.assert_close(experts, torch.stack(separate_matrices))


def test_newton_schulz_maps_singular_values_to_one_and_keeps_zero():
    torch.manual_seed(0)
    values = torch.linalg.svdvals(
        orthogonalize_newton_schulz(torch.randn(3, 64, 32), torch.float32)
    )
    assert 0.6 < values.min() < values.max() < 1.25
    assert not orthogonalize_newton_schulz(torch.zeros(1, 4, 4), torch.float32).any()
