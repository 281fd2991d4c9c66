"""Round one matrix so that its products with known inputs change least.

With X the inputs in the quantized model and X + D those in the dense one, each row q of the result minimises
|X q - (X + D) w|^2 + damping * |q - w|^2. With H = X'X + damping, that is (q - t)' H (q - t) plus a constant, where
t = w + H^-1 X'D w. So the solver moves w to t, chooses scales, rounds by GPTQ, and refines by coordinate descent.

Matrices are [inputs, outputs] here, so that each step works on a contiguous row.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mxquant import reference
from mxquant.formats import Element, Format, Packed
from mxquant.ops.products import HAS_BFLOAT16_DOT

DAMPING = 0.15  # as a share of the Hessian's mean diagonal
DAMPING_ROWS = 16384  # Beyond this many rows, that share falls with the square root of their number.
DAMPING_PER_INPUT = 0.5  # extra damping, times inputs / rows, since few rows give a noisy Hessian
OUTLIER = 4.0  # a row is scaled down until it counts for no more than this many median rows
FIRST_TOKENS = 1 / 16  # the first tokens of sequences are then made to count for at least this share of the rows
REFINEMENTS = 2
STAGES = 8  # With `Fisher.couplings`, a matrix's outputs are rounded in this many stages.

_PANEL = 64  # steps between matrix products
_SCALE_STEPS = {"e8m0": (0, 1, -1), "e4m3": (0, 1, -1, 2, -2, 3, 4, 5)}  # candidates, in codes from the first guess


class Statistics:
    """Sums over the inputs of a matrix: `hessian` is the lower triangle of X'X, and `drift` is X'D."""

    def __init__(self, width: int, device: torch.device, paired: bool) -> None:
        self.hessian = torch.zeros(width, width, dtype=torch.float32, device=device)
        self.drift = torch.zeros_like(self.hessian) if paired else None
        self.reached = False
        self.rows = 0  # how many rows were not all zero

    def add(
        self, x: Tensor, dense: Tensor | None = None, saliences: Sequence[Tensor] = (), firsts: Tensor | None = None
    ) -> None:
        """Add rows. `dense` holds the same rows in the dense model; without it, `drift` becomes None.

        `saliences` holds `Fisher.saliences` for the weights that take these rows: how much each row matters.
        `firsts` is True at the rows that start a causal language model's sequences.
        """
        self.reached = True
        if dense is None:
            self.drift = None
        # Products in bfloat16 are far faster on some CPUs, and lose little if the rows are bfloat16 already.
        dtype = x.dtype if x.dtype == torch.bfloat16 and x.is_cpu and HAS_BFLOAT16_DOT else torch.float32
        x, dense = x.float(), None if dense is None else dense.float()
        sizes = x.norm(dim=1) if dense is None else torch.maximum(x.norm(dim=1), dense.norm(dim=1))
        nonzero = sizes[sizes > 0]
        if not len(nonzero):
            return
        # A language model's first token can be larger than all the others together, and would be all that is fitted.
        weights = (OUTLIER**0.5 * nonzero.median() / sizes).clamp(max=1)
        if dense is not None and firsts is not None:
            # A first token attends only to itself, and attention can cancel most of its hidden state, errors included.
            # Aiming for the dense model's output would keep those errors, and the token could then fail to become the
            # attention sink that all later tokens need. So these rows keep the layer's own output, and count for more.
            dense = torch.where(firsts.unsqueeze(1), x, dense)
            weights[firsts] *= (FIRST_TOKENS * len(x) / firsts.sum()).clamp(min=1).sqrt()
        if saliences:  # They get half of the weight, since alone they would leave too few rows that count.
            squares = (sizes / nonzero.median()).square_()
            shares = torch.stack([salience / salience.dot(squares) for salience in saliences]).nan_to_num_(0, 0).mean(0)
            weights = (weights.square() + shares * weights.square().dot(squares)).sqrt_()
        weights = weights.unsqueeze(1)
        weighted = (x * weights).to(dtype)
        _add_gram(self.hessian, weighted)
        if self.drift is not None and dense is not None:
            _add_product(self.drift, weighted.T, (dense - x).mul_(weights).to(dtype))
        self.rows += len(nonzero)


def same_tokens(x: Tensor, dense: Tensor) -> bool:
    """Whether x's rows are those of `dense`, in order. A layer after a top-k gets as many tokens, but not the same."""
    if not len(x):
        return True
    step = -(-len(x) // 64)
    distances = torch.cdist(x[::step].float(), dense.float())
    own = distances[:, ::step].diagonal()
    # A misplaced row is about as far from its dense partner as from any dense row, and much nearer to another one.
    misplaced = (2 * own > distances.median(1).values) & (own > 2 * distances.amin(1))
    return 6 * int(misplaced.sum()) <= len(own)  # Rounding alone makes a few percent of rows look misplaced.


def _add_gram(total: Tensor, x: Tensor) -> None:
    """Add x'x to the lower triangle of `total`, in strips, which saves nearly half the work."""
    step = max(192, len(total) // 8)
    for start in range(0, len(total), step):
        end = start + step
        _add_product(total[start:end, :end], x[:, start:end].T, x[:, :end])


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    total.addmm_(a, b) if a.dtype == total.dtype else total.add_(a @ b)


def round_to(x: Tensor, element: Element) -> Tensor:
    """The element values nearest to float32 x, which is overwritten. Several times faster than encode and decode."""
    x = x.clamp_(-element.max, element.max)
    binade = (x.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=2.0**element.emin)
    # Adding a number whose last bit is worth one step makes the hardware round to a whole step.
    shift = binade.mul_(1.5 * 2.0 ** (23 - element.mbits))
    return x.add_(shift).sub_(shift)


class Solver:
    """Factors one Hessian, and rounds the matrices that share it. If factoring fails, `problem` says why."""

    def __init__(self, statistics: Statistics, format: Format, positions: int = 1) -> None:
        """The inputs of a convolution are its channels at each of the kernel's `positions`, each in its own blocks."""
        self.format, self.positions = format, positions
        self.problem: str | None = None
        hessian = statistics.hessian.tril().add_(statistics.hessian.tril(-1).T)
        mean = hessian.diagonal().mean()
        if not 0 < mean < torch.inf:
            self.problem = f"the squares of its inputs {'were all zero' if mean == 0 else 'overflowed'}"
            return
        hessian /= mean
        self.dead = int((hessian.diagonal() == 0).sum())
        self.singular = statistics.rows < len(hessian) - self.dead or _singular(hessian)

        hessian = self._to_stored_basis(self._to_stored_basis(hessian).T)
        damping = DAMPING * min(1, DAMPING_ROWS / statistics.rows) ** 0.5
        hessian.diagonal().add_(damping + DAMPING_PER_INPUT * min(1, len(hessian) / statistics.rows))
        try:
            self.order, self.hessian, self.factor = _ordered_cholesky(hessian)
        except torch.linalg.LinAlgError:
            self.problem = "its Hessian could not be factored"
        self.drift = None if statistics.drift is None else statistics.drift / mean

    def solve(self, weights: list[Tensor], outs: list[Packed], couplings: Sequence[list[Tensor]] = ()) -> None:
        """Overwrite `outs`, the plain roundings of [outputs, ..., inputs] `weights`. Tensor and row scales are kept.

        `couplings` holds `Fisher.couplings` for each weight, if they are known.
        """
        joined = torch.cat([weight.flatten(1).float() for weight in weights])
        targets = self._target(joined).split(list(map(len, weights)), 1)
        if not any(couplings):
            self._round(targets, outs)
            return
        errors = [torch.zeros_like(target) for target in targets]
        for stage in zip(*map(_stages, targets, errors, couplings), strict=True):
            outputs, corrected = zip(*stage, strict=True)
            parts = [out.rows(some) for out, some in zip(outs, outputs, strict=True)]
            for i, (some, rounded) in enumerate(zip(outputs, self._round(corrected, parts), strict=True)):
                errors[i][:, some] = targets[i][:, some] - rounded
                outs[i].qdata[some], outs[i].scale[some] = parts[i].qdata, parts[i].scale

    def _round(self, targets: Sequence[Tensor], outs: list[Packed]) -> Sequence[Tensor]:
        """Store the codes and block scales for each target in its `out`, and return the values that they stand for."""
        format, order, element = self.format, self.order, self.format.element
        sizes, restore = [target.shape[1] for target in targets], order.argsort()
        # An error costs what is left of its input's variance once the later inputs have made up for it.
        costs = self.factor.diagonal().square()[restore]
        scales = torch.cat(
            [_choose_scales(part[restore], costs, out) for part, out in zip(targets, outs, strict=True)], 1
        )
        blocks = (order // format.block_size).tolist()
        steps, target = [scales[block] for block in blocks], torch.cat(list(targets), 1)

        errors = _sweep(target, steps, self.factor, element)
        for _ in range(REFINEMENTS):
            _refine(target, errors, steps, self.hessian, element)
        rounded = target.sub_(errors)
        values = rounded[restore].unflatten(0, (len(scales), format.block_size)) / scales.unsqueeze(1)
        for part, out in zip(values.flatten(0, 1).split(sizes, 1), outs, strict=True):
            codes = reference.encode(round_to(part.T.contiguous(), element), element)
            out.qdata.copy_(reference.pack(codes, element.bits).view(out.qdata.shape))
        return rounded.split(sizes, 1)

    def _to_stored_basis(self, x: Tensor) -> Tensor:
        """The last dimension of x in the basis that the format stores: padded to whole blocks, and rotated."""
        blocks = reference.to_blocks(x.unflatten(-1, (self.positions, -1)), self.format)
        return (reference.rotate(blocks) if self.format.hadamard else blocks).flatten(-3)

    def _target(self, weight: Tensor) -> Tensor:
        """The unrounded weights that best give the dense outputs from the quantized model's inputs."""
        target = self._to_stored_basis(weight).T[self.order].contiguous()
        if self.drift is not None:
            correction = self._to_stored_basis(weight @ self.drift.T).T[self.order]
            correction = torch.linalg.solve_triangular(self.factor.T, correction, upper=True)
            target += torch.linalg.solve_triangular(self.factor, correction, upper=False)
        return target


def _ordered_cholesky(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The order of rounding, the matrix permuted to that order, and a lower triangular R with R'R equal to that."""
    # The largest diagonal entries go first, while there are many others left to make up for their errors.
    order = matrix.diagonal().argsort(descending=True, stable=True)
    matrix = matrix[order.unsqueeze(1), order]
    # Factoring from the last index backwards gives GPTQ's factor without inverting the matrix.
    return order, matrix, torch.linalg.cholesky(matrix.flip(0, 1)).flip(0, 1).T.contiguous()


def _stages(target: Tensor, errors: Tensor, panels: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each stage's output indices, and the values to round for them. The caller fills in `errors` as it goes.

    Errors e in the outputs cost e'Fe, where `panels` holds the blocks on F's diagonal. With F = R'R that is |Re|^2, and
    a stage's rows of R involve only its own outputs and earlier ones. So it gets the values that make its rows zero.
    """
    if not panels:
        indices = torch.arange(target.shape[1], device=target.device)
        yield from ((some, target[:, some]) for some in indices.tensor_split(STAGES))
        return
    factors, offset = [], 0
    for panel in panels:
        order, _, factor = _ordered_cholesky(panel)
        factors.append((offset + order, factor))
        offset += len(panel)
    for stage in range(STAGES):
        outputs, corrected = [], []
        for order, factor in factors:
            start, end = len(order) * stage // STAGES, len(order) * (stage + 1) // STAGES
            feedback = torch.linalg.solve_triangular(
                factor[start:end, start:end], factor[start:end, :start], upper=False
            )
            outputs.append(order[start:end])
            corrected.append(target[:, outputs[-1]].addmm_(errors[:, order[:start]], feedback.T))
        yield torch.cat(outputs), torch.cat(corrected, 1)


def _singular(hessian: Tensor) -> bool:
    """Whether an input that is not dead is a combination of others, to within float32's precision."""
    norms = hessian.diagonal().sqrt()
    norms = torch.where(norms > 0, norms, 1)
    factor, failed = torch.linalg.cholesky_ex((hessian / norms / norms.unsqueeze(1)).fill_diagonal_(1))
    return bool(failed or factor.diagonal().min() < 3e-3)


def _choose_scales(target: Tensor, costs: Tensor, out: Packed) -> Tensor:
    """Store the scales of least weighted error in `out`, and return their values as [blocks, outputs]."""
    format = out.format
    blocks = target.unflatten(0, (-1, format.block_size))
    if format.row_scaled:
        return out.scale.flatten(1).T.repeat_interleave(format.blocks(out.length), 0)
    amax = blocks.abs().amax(1)
    if out.tensor_scale is None:
        first = reference.e8m0_scales(amax, Format(format.elem_dtype, format.block_size))
    else:
        factor = out.tensor_scale.reciprocal() if format.reciprocal else out.tensor_scale
        first = reference.e4m3_scales(amax, factor.flatten(), format)

    def values(codes: Tensor) -> Tensor:
        return reference.scale_values(codes.T, out.tensor_scale, format).T.contiguous()

    unit = values(first)
    costs = costs.view(len(blocks), 1, format.block_size)
    best, least = first, torch.full_like(amax, torch.inf)
    for step in _SCALE_STEPS[format.scale_type]:
        codes = (first.int() + step).clamp(*reference.scale_limits(format)).to(torch.uint8)
        scale = values(codes)
        scaled = blocks / scale.unsqueeze(1)
        squares = round_to(scaled.clone(), format.element).sub_(scaled).square_()
        error = (costs @ squares).squeeze(1) * (scale / unit).square()  # in units that cannot overflow
        best, least = torch.where(error < least, codes, best), torch.minimum(error, least)
    out.scale.copy_(best.T.reshape(out.scale.shape))
    return values(best)


def _sweep(target: Tensor, steps: list[Tensor], factor: Tensor, element: Element) -> Tensor:
    """GPTQ: round each input's weights in turn, making up for the errors so far. Returns target - rounded."""
    feedback = factor / factor.diagonal().unsqueeze(1)
    errors = torch.empty_like(target)
    for start in range(0, len(target), _PANEL):
        panel = slice(start, start + _PANEL)
        corrected = torch.addmm(target[panel], feedback[panel, :start], errors[:start])
        _round_panel(corrected, target[panel], steps[panel], feedback[panel, panel], element, errors[panel])
    return errors


def _refine(target: Tensor, errors: Tensor, steps: list[Tensor], hessian: Tensor, element: Element) -> None:
    """Move each input's weights in turn to their best values, given all the others. The loss cannot rise."""
    for start in range(0, len(target), _PANEL):
        panel = slice(start, start + _PANEL)
        feedback = hessian[panel] / hessian.diagonal()[panel].unsqueeze(1)
        current = target[panel] - errors[panel]
        changes = torch.empty_like(current)
        _round_panel(
            torch.addmm(current, feedback, errors), current, steps[panel], feedback[:, panel], element, changes
        )
        errors[panel] += changes


def _round_panel(
    corrected: Tensor, origins: Tensor, steps: list[Tensor], feedback: Tensor, element: Element, out: Tensor
) -> None:
    """Set out[i] to origins[i] - round(corrected[i] + feedback[i, :i] @ out[:i]), for each i in turn."""
    for i, (value, origin, step, row) in enumerate(zip(corrected, origins, steps, out, strict=True)):
        value.addmv_(out[:i].T, feedback[i, :i])
        torch.addcmul(origin, round_to(value.div_(step), element), step, value=-1, out=row)
