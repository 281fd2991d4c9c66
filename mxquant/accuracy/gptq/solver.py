"""Round one matrix so that its products with known inputs change least.

With X the inputs in the quantized model and X + D those in the dense one, a ridge regression finds the row t for which
X t is nearest to the dense output (X + D) w. That is t = w + (X'X + ridge)^-1 X'D w. If the outputs are added to a
residual stream that is off by S, then X'S is added to X'D w. The rounded row q then minimises (q - t)' H (q - t), with
the Hessian H = X'X + damping.
So the solver moves w to t, rounds it by GPTQ a block at a time, and refines each block given all the others.

Matrices are [inputs, outputs] here, so that each step works on a contiguous row.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mxquant import backends, reference
from mxquant.accuracy.gptq.blocks import candidate_scales, round_block, round_to
from mxquant.accuracy.gptq.statistics import Statistics
from mxquant.formats import Format, Packed

DAMPING = 0.06  # as a share of the Hessian's mean diagonal
DAMPING_ROWS = 16384  # Beyond this many rows, that share falls with the square root of their number.
DAMPING_PER_INPUT = 0.5  # extra damping, times (inputs / rows)^1.5, since few rows give a noisy Hessian
RIDGE = 9.0  # times the damping. The regression overfits far sooner than the rounding does.
RESIDUAL_ROWS = 4  # With fewer rows for each input, a residual is corrected only in part, since the fit is noisy.
REFINEMENTS = 2
STAGES = 8  # With `Fisher.couplings`, a matrix's outputs are rounded in this many stages.

_PANEL = 128  # inputs between the large matrix products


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
        damping += DAMPING_PER_INPUT * min(1, len(hessian) / statistics.rows) ** 1.5
        hessian.diagonal().add_(damping)
        try:
            self.order, self.hessian, self.factor = _ordered_cholesky(hessian, format.block_size)
            if statistics.drift is not None:
                hessian.diagonal().add_((RIDGE - 1) * damping)
                self._ridge_factor = torch.linalg.cholesky(hessian)
        except torch.linalg.LinAlgError:
            self.problem = "its Hessian could not be factored"
        self.drift = None if statistics.drift is None else statistics.drift / mean
        trust = min(1, statistics.rows / (RESIDUAL_ROWS * len(hessian)))
        self.residual_drift = None if statistics.residual_drift is None else statistics.residual_drift * (trust / mean)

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
        format, size = self.format, self.format.block_size
        candidates = [
            candidate_scales(target, out, self.order[::size] // size) for target, out in zip(targets, outs, strict=True)
        ]
        scales = torch.cat([values for _, values in candidates], 2).contiguous()
        rounding = _Rounding(torch.cat(list(targets), 1).contiguous(), scales, format)
        rounding.sweep(self.factor)
        for _ in range(REFINEMENTS):
            rounding.refine(self.hessian)

        sizes, restore = [target.shape[1] for target in targets], self.order.argsort()
        choices = rounding.choices.long().unsqueeze(1)
        elements = (rounding.values.unflatten(0, (-1, size)) / scales.gather(1, choices)).flatten(0, 1)[restore]
        parts = zip(elements.split(sizes, 1), choices.split(sizes, 2), candidates, outs, strict=True)
        for part, chosen, (scale_bytes, _), out in parts:
            out.qdata.copy_(_packed_codes(part.T, format).view(out.qdata.shape))
            if scale_bytes is not None:
                out.scale.copy_(scale_bytes.gather(1, chosen)[restore[::size] // size, 0].T.reshape(out.scale.shape))
        return rounding.values.split(sizes, 1)

    def _to_stored_basis(self, x: Tensor) -> Tensor:
        """The last dimension of x in the basis that the format stores: padded to whole blocks, and rotated."""
        blocks = reference.to_blocks(x.unflatten(-1, (self.positions, -1)), self.format)
        return (reference.rotate(blocks) if self.format.hadamard else blocks).flatten(-3)

    def _target(self, weight: Tensor) -> Tensor:
        """The unrounded weights that best give the dense outputs from the quantized model's inputs."""
        target = self._to_stored_basis(weight).T
        if self.drift is not None:
            correction = weight @ self.drift.T
            if self.residual_drift is not None:
                correction += self.residual_drift.T
            correction = torch.linalg.solve_triangular(
                self._ridge_factor, self._to_stored_basis(correction).T, upper=False
            )
            target = target + torch.linalg.solve_triangular(self._ridge_factor.T, correction, upper=True)
        return target[self.order].contiguous()


def _ordered_cholesky(matrix: Tensor, block_size: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    """The order of rounding, the matrix permuted to that order, and a lower triangular R with R'R equal to that."""
    # The largest diagonal entries go first, while there are many others left to make up for their errors.
    # Each block stays together, and is placed by its largest entry.
    sizes, within = matrix.diagonal().view(-1, block_size).sort(descending=True, stable=True)
    blocks = sizes[:, 0].argsort(descending=True, stable=True)
    order = (within[blocks] + block_size * blocks.unsqueeze(1)).flatten()
    matrix = matrix.index_select(0, order).index_select(1, order)
    return order, matrix, _backward_cholesky(matrix)


def _backward_cholesky(matrices: Tensor) -> Tensor:
    """Factoring from the last index backwards gives GPTQ's factor without inverting the matrix."""
    return torch.linalg.cholesky(matrices.flip(-2, -1)).flip(-2, -1).mT.contiguous()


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


def _packed_codes(elements: Tensor, format: Format) -> Tensor:
    """The bytes of [outputs, inputs] values that are elements but for the error of a division."""
    element, nearest = format.element, round_to(elements.contiguous(), format.element)
    if not nearest.is_cpu:
        return reference.pack(reference.encode(nearest, element), element.bits)
    # The cast kernel is many times faster than the reference's encoder. It reads row scales, which are 1 here.
    plain = Format(format.elem_dtype, format.block_size, scale_type="row", scale_rounding="nearest")
    out = Packed.empty(nearest.shape, plain, nearest.device)
    out.scale.fill_(1)
    backends.select(nearest).cast(nearest, out)
    return out.qdata


class _Rounding:
    """The values and the choices of scale for a target, whose blocks are in the order of rounding."""

    def __init__(self, target: Tensor, scales: Tensor, format: Format) -> None:
        self._target, self._scales, self._format, self._size = target, scales, format, format.block_size
        self.values, self._errors = target.clone(), torch.zeros_like(target)  # The errors are target - values.
        self.choices = target.new_full((len(scales), target.shape[1]), -1)

    def sweep(self, factor: Tensor) -> None:
        """GPTQ: round each block in turn, making up for the errors of those before it."""
        factors = self._diagonal_blocks(factor)
        strips = factor.unflatten(0, (-1, self._size))
        self._round_all(torch.linalg.solve_triangular(factors, strips, upper=False), factors, only_earlier=True)

    def refine(self, hessian: Tensor) -> None:
        """Round each block again, given all the others. The loss cannot rise."""
        blocks = self._diagonal_blocks(hessian)
        strips = hessian.unflatten(0, (-1, self._size))
        self._round_all(torch.linalg.inv(blocks) @ strips, _backward_cholesky(blocks), only_earlier=False)

    def _diagonal_blocks(self, matrix: Tensor) -> Tensor:
        count = len(matrix) // self._size
        return matrix.view(count, self._size, count, self._size).diagonal(0, 0, 2).permute(2, 0, 1).contiguous()

    def _round_all(self, gains: Tensor, factors: Tensor, only_earlier: bool) -> None:
        """Block b is best at its values plus gains[b] @ errors, and missing that by e costs |factors[b] @ e|^2."""
        size, gains, diagonals = self._size, gains.flatten(0, 1), factors.diagonal(0, 1, 2)
        feedback, costs = (factors / diagonals.unsqueeze(2)).contiguous(), diagonals.square().contiguous()
        step = max(_PANEL, size)
        for start in range(0, len(gains), step):
            panel, known = slice(start, start + step), slice(start if only_earlier else None)
            wanted = torch.addmm(self.values[panel], gains[panel, known], self._errors[known])
            changes = self.values[panel].clone()  # of the errors, once a block is rounded
            for done in range(0, len(wanted), size):
                block, rows = (start + done) // size, slice(start + done, start + done + size)
                best = wanted[done : done + size].addmm_(gains[rows, start : start + done], changes[:done])
                values, scales = self.values[rows], self._scales[block]
                round_block(self._format, best, feedback[block], costs[block], scales, values, self.choices[block])
                changes[done : done + size] -= values
            torch.sub(self._target[panel], self.values[panel], out=self._errors[panel])
