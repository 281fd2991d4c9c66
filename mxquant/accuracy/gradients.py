"""Gradients at a model's layers that show how much a small change there would move the model's output.

If one layer's output moves by d, the KL divergence is about half the mean square of g . d, where g is the gradient
there of the log probability of a token drawn from the model. For outputs that are not logits, a sum with random signs
does the same for the squared error.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mxquant.accuracy.batches import Batch
from mxquant.accuracy.outputs import find_logits, main_outputs


class Gradients:
    """Call `tap` on layers' outputs during a forward pass, and then `backward`."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._generator = model, torch.Generator().manual_seed(0)
        self._zeros: list[Tensor] = []  # a leaf for each tapped tensor, so that the backward pass reaches it

    def tap(self, y: Tensor, receive: Callable[[Tensor], None]) -> Tensor:
        """Returns a tensor to use instead of y. `receive` is called with its gradient, if the output depends on it."""
        self._zeros.append(y.new_zeros((), requires_grad=True))
        y = y + self._zeros[-1]
        y.register_hook(lambda gradient: None if gradient is None else receive(gradient))
        return y

    def backward(self, batch: Batch, output: Any) -> None:
        zeros, self._zeros = self._zeros, []
        if zeros and torch.is_grad_enabled():
            torch.autograd.grad(self._objective(batch, output), zeros, allow_unused=True)

    def _objective(self, batch: Batch, output: Any) -> Tensor:
        """The scalar to differentiate: the log probability of sampled tokens, or a sum with random signs."""
        logits = find_logits(self._model, batch, output)
        if logits is None:
            rows = [batch.output_rows(x) for x in main_outputs(output)]
            return sum(((x * (self._uniform(x.shape, x) - 0.5).sign()).sum() for x in rows), torch.zeros(()))
        logits = batch.output_rows(logits)
        probs = logits.detach().softmax(-1, dtype=torch.float32)
        drawn = torch.searchsorted(probs.cumsum(-1), self._uniform((len(probs), 1), probs))
        probs.neg_().scatter_add_(1, drawn.clamp(max=probs.shape[1] - 1), probs.new_ones(len(probs), 1))
        return with_gradient(logits, probs)

    def _uniform(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        return torch.rand(shape, generator=self._generator, device="cpu").to(like.device)


def with_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    """A scalar whose gradient with respect to x is `gradient`. Autograd saves nothing for it, and logits are large."""
    x = x.view_as(x)
    if x.requires_grad:
        x.register_hook(lambda ones: gradient.to(ones.dtype))
    return x.sum()
