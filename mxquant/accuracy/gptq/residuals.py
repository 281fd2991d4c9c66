"""Find the tensor that a layer's output is added to, such as a transformer's residual stream.

Only the sum goes on, so such a layer can also make up for the errors that the other tensor holds.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from mxquant.accuracy.interception import ProductInterceptor
from mxquant.accuracy.isolation import is_in_place

OnSum = Callable[[Tensor, float], None]  # takes the other tensor, and the number that the output was multiplied by


class _Followed(NamedTuple):
    tensor: Tensor
    factor: float
    on_sum: OnSum


class SumInterceptor(ProductInterceptor):
    """A `ProductInterceptor` that can also follow one tensor to its first use."""

    _followed: _Followed | None = None

    def follow(self, output: Tensor, on_sum: OnSum) -> None:
        """Call `on_sum` before `output` is added to a tensor of its shape, if that is the first use of its values."""
        self._followed = _Followed(output, 1.0, on_sum)

    def stop_following(self) -> None:
        self._followed = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        followed = self._followed
        if followed is None or not any(arg is followed.tensor for arg in args):
            return super().__torch_function__(func, types, args, kwargs)
        self._followed, name = None, getattr(func, "__name__", "")
        others = [arg for arg in args if arg is not followed.tensor]
        other = others[0] if len(args) == 2 and others and not kwargs else None
        if name in ("add", "add_") and isinstance(other, Tensor) and other.shape == followed.tensor.shape:
            followed.on_sum(other, followed.factor)
        result = super().__torch_function__(func, types, args, kwargs)
        if name == "mul" and isinstance(other, int | float) and other:
            self._followed = followed._replace(tensor=result, factor=followed.factor * other)
        elif name in ("numel", "size", "dim") or (name == "__get__" and not isinstance(result, Tensor)):
            self._followed = followed  # These read no values. `__get__` gives an attribute, such as the shape.
        elif result is followed.tensor and not is_in_place(name) and not (kwargs or {}).get("inplace"):
            self._followed = followed  # such as dropout in evaluation
        return result
