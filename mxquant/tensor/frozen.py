"""Packed weights are not trainable: an optimizer's step is far smaller than the gap between two of their values.

Setting `requires_grad` is no error by itself, because `nn.Parameter(t)`, `load_state_dict(assign=True)`, transformers
and PEFT all do it to weights that nobody goes on to train. The error comes with the attempt.
"""

from typing import Any, NoReturn

from torch import Tensor, nn

from mxquant.tensor.dispatch import overrides
from mxquant.tensor.mxtensor import MXTensor


def refuse_training(*_: Any) -> NoReturn:
    raise RuntimeError(
        "a packed weight (MXTensor) has requires_grad=True, but is not trainable. Freeze it with requires_grad_(False) "
        "and train LoRA adapters; or call mxquant.dequantize_(model) first, and for MX training then "
        "quantize_(model, MXTrainingConfig())"
    )


def check_frozen(t: Tensor) -> None:
    """Raise if `t`, which an in-place op is about to update, is being trained."""
    if (t.requires_grad and t.is_leaf) or getattr(t, "_is_trainable_data", False):
        refuse_training()


@overrides(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _set_requires_grad(func: Any, t: MXTensor, *args: Any, **kwargs: Any) -> Any:
    was_frozen = isinstance(t, nn.Parameter) and not t.requires_grad
    result = func(t, *args, **kwargs)
    if was_frozen and t.requires_grad and not t.is_inference():
        t.register_hook(refuse_training)
    return result


@overrides(Tensor.data.__get__)  # type: ignore[attr-defined]
def _get_data(func: Any, t: MXTensor) -> Tensor:
    data = func(t)
    data._is_trainable_data = t.requires_grad  # Hand-written optimizers update `weight.data`.
    return data
