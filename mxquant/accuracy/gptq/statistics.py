"""The sums over a matrix's inputs that the solver needs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mxquant.ops.products import HAS_BFLOAT16_DOT

OUTLIER = 4.0  # a row is scaled down until it counts for no more than this many median rows
FIRST_TOKENS = 1 / 16  # the first tokens of sequences are then made to count for at least this share of the rows


class Statistics:
    """Sums over a matrix's inputs: `hessian` is the lower triangle of X'X, `drift` is X'D, and `residual_drift` X'S.

    D is the dense model's inputs minus X, and S the same difference for the tensor that the outputs are added to.
    """

    def __init__(self, width: int, device: torch.device, paired: bool) -> None:
        self.hessian = torch.zeros(width, width, dtype=torch.float32, device=device)
        self.drift = torch.zeros_like(self.hessian) if paired else None
        self.residual_drift: Tensor | None = None
        self.reached = False
        self.rows = 0  # how many rows were not all zero

    def add(
        self,
        x: Tensor,
        dense: Tensor | None = None,
        saliences: Sequence[Tensor] = (),
        firsts: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> None:
        """Add rows. `dense` holds the same rows in the dense model; without it, `drift` becomes None.

        `saliences` holds `Fisher.saliences` for the weights that take these rows: how much each row matters.
        `firsts` is True at the rows that start a causal language model's sequences. `residual` holds S.
        """
        self.reached = True
        if dense is None:
            self.drift = None
        # Products in bfloat16 are far faster on some CPUs, and lose little if the rows are bfloat16 already.
        dtype = x.dtype if x.dtype == torch.bfloat16 and x.is_cpu and HAS_BFLOAT16_DOT else torch.float32
        x, dense = x.to(dtype), None if dense is None else dense.to(dtype)
        sizes = (x.norm(dim=1) if dense is None else torch.maximum(x.norm(dim=1), dense.norm(dim=1))).float()
        nonzero = sizes[sizes > 0]
        if not len(nonzero):
            return
        # A language model's first token can be larger than all the others together, and would be all that is fitted.
        weights = (OUTLIER**0.5 * nonzero.median() / sizes).clamp(max=1)
        if dense is not None and firsts is not None:
            # A first token attends only to itself, and attention can cancel most of its hidden state, errors included.
            # Aiming for the dense model's output would keep those errors, and the token could then fail to become the
            # attention sink that all later tokens need. So these rows keep the layer's own output, and count for more.
            weights[firsts] *= (FIRST_TOKENS * len(x) / firsts.sum()).clamp(min=1).sqrt()
        if saliences:  # They get half of the weight, since alone they would leave too few rows that count.
            squares = (sizes / nonzero.median()).square_()
            shares = torch.stack([salience / salience.dot(squares) for salience in saliences]).nan_to_num_(0, 0).mean(0)
            weights = (weights.square() + shares * weights.square().dot(squares)).sqrt_()
        weights = weights.unsqueeze(1).to(dtype)
        weighted = x * weights
        _add_gram(self.hessian, weighted)
        if self.drift is not None and dense is not None:
            weights = weights if firsts is None else weights.masked_fill(firsts.unsqueeze(1), 0)
            _add_product(self.drift, weighted.T, (dense - x).mul_(weights))
            if residual is not None:
                if self.residual_drift is None:
                    self.residual_drift = self.hessian.new_zeros(x.shape[1], residual.shape[1])
                _add_product(self.residual_drift, weighted.T, residual.to(dtype) * weights)
        self.rows += len(nonzero)


def same_tokens(x: Tensor, dense: Tensor) -> bool:
    """Whether x's rows are those of `dense`, in order. A layer after a top-k gets as many tokens, but not the same."""
    if not len(x):
        return True
    step = -(-len(x) // 64)
    features = slice(None, None, -(-x.shape[1] // 256))  # A few hundred tell rows apart.
    distances = torch.cdist(x[::step, features].float(), dense[:, features].float())
    own = distances[:, ::step].diagonal()
    # A misplaced row is about as far from its dense partner as from any dense row, and much nearer to another one.
    misplaced = (2 * own > distances.median(1).values) & (own > 2 * distances.amin(1))
    return 6 * int(misplaced.sum()) <= len(own)  # Rounding alone makes a few percent of rows look misplaced.


def _add_gram(total: Tensor, x: Tensor) -> None:
    """Add x'x to the lower triangle of `total`, in strips, which saves nearly half the work."""
    if x.dtype != total.dtype:
        # A bfloat16 product is rounded to 8 bits. The rows' mean can be most of it, and its rounding error would then
        # outweigh the damping. So that part is added in float32, and a larger diagonal covers the error of the rest.
        mean = x.mean(0, dtype=total.dtype)
        total.addr_(mean, mean, alpha=len(x))
        x = x - mean.to(x.dtype)
        total.diagonal().add_(x.square().sum(0), alpha=2 * torch.finfo(x.dtype).eps)
    step = max(192, len(total) // 8)
    for start in range(0, len(total), step):
        end = start + step
        _add_product(total[start:end, :end], x[:, start:end].T, x[:, :end])


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    total.addmm_(a, b) if a.dtype == total.dtype else total.add_(a @ b)
