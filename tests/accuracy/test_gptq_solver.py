import pytest
import torch
from helpers import every_value

from mxquant import backends, ops, reference
from mxquant.accuracy.gptq import blocks
from mxquant.accuracy.gptq import solver as solver_module
from mxquant.accuracy.gptq.solver import Solver
from mxquant.accuracy.gptq.statistics import Statistics
from mxquant.formats import ELEMENTS, Q5_0, Format

NVFP4 = Format("fp4_e2m1", 16, "e4m3", "nearest")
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
    got, expected = blocks.round_to(x.clone(), element), reference.decode(reference.encode(x, element), element)
    if element.mbits:
        assert torch.equal(got, expected)
    else:  # Without a mantissa, ties go the other way half of the time.
        assert torch.equal((got - x).abs(), (expected - x).abs())


def test_sweep_is_the_textbook_algorithm(backend):
    """Optimal Brain Quantization in a fixed order, with the inverse Hessian downdated at each step, in float64."""
    solver, weight = Solver(statistics(correlated(500, 160)), Format()), torch.randn(160, 24) * 2
    inverse, expected = solver.hessian.double().inverse(), weight.double()
    for i in range(160):
        rounded = GRID[(expected[i].unsqueeze(1) - GRID).abs().argmin(1)]
        expected -= torch.outer(inverse[:, i] / inverse[i, i], expected[i] - rounded)
        inverse = inverse - torch.outer(inverse[:, i], inverse[i]) / inverse[i, i]
    rounding = solver_module._Rounding(weight, torch.ones(5, 1, 24), Format())
    rounding.sweep(solver.factor)
    torch.testing.assert_close(rounding.values, expected.float(), atol=1e-5, rtol=0)


def test_refining_lowers_every_rows_loss(backend):
    solver, weight = Solver(statistics(correlated(500, 160)), NVFP4), torch.randn(160, 24) * 2
    rounding = solver_module._Rounding(weight, torch.rand(10, 4, 24) + 0.5, NVFP4)
    losses = []
    for step, matrix in (rounding.sweep, solver.factor), (rounding.refine, solver.hessian):
        step(matrix)
        errors = weight - rounding.values
        losses.append((solver.hessian @ errors * errors).sum(0))
    assert (losses[1] <= losses[0] * 1.0001).all() and losses[1].sum() < 0.98 * losses[0].sum()


@pytest.mark.parametrize("format", [*map(Format, ELEMENTS), Q5_0], ids=lambda format: format.spec)
@pytest.mark.parametrize(("size", "outputs"), [(16, 37), (256, 3)])
def test_the_kernel_rounds_a_block_as_torch_does(backend, format, size, outputs):
    target = torch.randn(size, outputs) * format.element.max / 3
    feedback = (torch.randn(size, size) / size).tril(-1).fill_diagonal_(1)
    arguments = format, target, feedback, torch.rand(size), torch.rand(5, outputs) + 0.5
    results = []
    for each in backend, backends.REFERENCE:
        values, choices = target.clone(), torch.full((outputs,), -1.0)
        choices[0] = 2  # Nothing beats its values, which are the target itself.
        with backends.use(each):
            blocks.round_block(*arguments, values, choices)
        assert torch.equal(values[:, 0], target[:, 0]) and choices[0] == 2
        assert (values[:, 1:].abs() <= format.element.max * arguments[4][choices.long(), range(outputs)][1:]).all()
        results.append((arguments[3] @ (feedback @ (target - values)).square()).sum())
    torch.testing.assert_close(*results, rtol=1e-2, atol=0)  # A near tie may fall either way.


def test_target_is_the_ridge_regression_on_the_dense_outputs(monkeypatch):
    monkeypatch.setattr("mxquant.accuracy.gptq.statistics.OUTLIER", 1e9)
    x, weight = correlated(400, 416), torch.randn(8, 416)
    dense = x * 1.1 + torch.randn_like(x)
    solver = Solver(statistics(x, dense), Format())
    damping = solver_module.DAMPING + solver_module.DAMPING_PER_INPUT
    ridge = (solver_module.RIDGE * damping * x.square().sum(0).mean()).sqrt()
    system = torch.cat([x, ridge * torch.eye(416)]).double()
    expected = torch.linalg.lstsq(system, torch.cat([dense @ weight.T, ridge * weight.T]).double()).solution
    torch.testing.assert_close(solver._target(weight), expected[solver.order].float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("loud", "scale"), [(0, 128), (1, 126)])
def test_the_scale_serves_the_inputs_that_matter(loud, scale):
    weight = torch.zeros(1, 32)
    weight[0, :2] = torch.tensor([7.9, 0.25])  # One needs twice the usual scale and the other half of it.
    x = torch.randn(2000, 32).sign() * 0.01
    x[:, loud] *= 1e4
    codes, scales = blocks.candidate_scales(weight.T, ops.cast(weight, Format()), torch.arange(1))
    costs, choice = x.square().mean(0), torch.tensor([-1.0])
    blocks.round_block(Format(), weight.T, torch.eye(32), costs, scales[0], torch.zeros(32, 1), choice)
    assert codes.flatten()[int(choice)] == scale


@pytest.mark.parametrize("offset", [0, 30])
def test_a_hessian_from_bfloat16_products_can_be_factored(monkeypatch, offset):
    """All inputs share a large mean, or else twelve are large and nearly equal."""
    monkeypatch.setattr("mxquant.accuracy.gptq.statistics.HAS_BFLOAT16_DOT", True)
    x = torch.randn(128, 1024) * 0.1 + offset * torch.randn(1024)
    x[:, :12] += 10 * torch.randn(128, 1) * (1 + torch.rand(12))
    result = statistics(x.bfloat16())
    result.rows = 1 << 20  # for the least damping
    assert Solver(result, NVFP4).problem is None


def test_one_huge_row_does_not_take_over():
    x = torch.randn(200, 32)
    x[0] *= 1e4
    trace = statistics(x).hessian.trace()
    assert x[1:].square().sum() < trace < 1.05 * x[1:].square().sum()
