import pytest
import torch
from helpers import every_value

from mxquant import ops, reference
from mxquant.accuracy.gptq import solver as solver_module
from mxquant.accuracy.gptq.solver import Solver, Statistics
from mxquant.formats import ELEMENTS, Format

FP4 = ELEMENTS["fp4_e2m1"]
GRID = torch.tensor([-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def correlated(rows, width):
    return torch.randn(rows, width) @ (torch.randn(width, width) * torch.logspace(0, -2, width).unsqueeze(1))


def statistics(x, dense=None):
    result = Statistics(x.shape[1], x.device, paired=True)
    result.add(x, dense)
    return result


@pytest.mark.parametrize("element", ELEMENTS.values(), ids=ELEMENTS)
def test_fast_rounding_is_the_references(element):
    x = every_value(torch.float16).float()
    x = x[x.isfinite()]
    got, expected = solver_module.round_to(x.clone(), element), reference.decode(reference.encode(x, element), element)
    if element.mbits:
        assert torch.equal(got, expected)
    else:  # Without a mantissa, ties go the other way half of the time.
        assert torch.equal((got - x).abs(), (expected - x).abs())


def test_sweep_is_the_textbook_algorithm():
    """Optimal Brain Quantization in a fixed order, with the inverse Hessian downdated at each step, in float64."""
    solver, weight = Solver(statistics(correlated(500, 160)), Format()), torch.randn(160, 24) * 2
    inverse, expected = solver.hessian.double().inverse(), weight.double()
    for i in range(160):
        rounded = GRID[(expected[i].unsqueeze(1) - GRID).abs().argmin(1)]
        expected -= torch.outer(inverse[:, i] / inverse[i, i], expected[i] - rounded)
        inverse = inverse - torch.outer(inverse[:, i], inverse[i]) / inverse[i, i]
    errors = solver_module._sweep(weight, [torch.ones(24)] * 160, solver.factor, FP4)
    torch.testing.assert_close(weight - errors, expected.float(), atol=1e-5, rtol=0)


def test_refining_lowers_every_rows_loss():
    solver, weight = Solver(statistics(correlated(500, 160)), Format()), torch.randn(160, 24) * 2
    steps = [torch.ones(24)] * 160
    errors = solver_module._sweep(weight, steps, solver.factor, FP4)
    before = (solver.hessian @ errors * errors).sum(0)
    solver_module._refine(weight, errors, steps, solver.hessian, FP4)
    after = (solver.hessian @ errors * errors).sum(0)
    assert (after <= before * 1.0001).all() and after.sum() < 0.98 * before.sum()


def test_target_is_the_ridge_regression_on_the_dense_outputs(monkeypatch):
    monkeypatch.setattr(solver_module, "OUTLIER", 1e9)
    x, weight = correlated(400, 416), torch.randn(8, 416)
    dense = x * 1.1 + torch.randn_like(x)
    solver = Solver(statistics(x, dense), Format())
    ridge = ((solver_module.DAMPING + solver_module.DAMPING_PER_INPUT) * x.square().sum(0).mean()).sqrt()
    system = torch.cat([x, ridge * torch.eye(416)]).double()
    expected = torch.linalg.lstsq(system, torch.cat([dense @ weight.T, ridge * weight.T]).double()).solution
    torch.testing.assert_close(solver._target(weight), expected[solver.order].float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("loud", "scale"), [(0, 128), (1, 126)])
def test_the_scale_serves_the_inputs_that_matter(loud, scale):
    weight = torch.zeros(1, 32)
    weight[0, :2] = torch.tensor([7.9, 0.25])  # One needs twice the usual scale and the other half of it.
    x = torch.randn(2000, 32).sign() * 0.01
    x[:, loud] *= 1e4
    out = ops.cast(weight, Format())
    costs = x.square().mean(0)
    solver_module._choose_scales(weight.T, costs, out)
    assert out.scale.item() == scale


def test_one_huge_row_does_not_take_over():
    x = torch.randn(200, 32)
    x[0] *= 1e4
    trace = statistics(x).hessian.trace()
    assert x[1:].square().sum() < trace < 1.05 * x[1:].square().sum()
