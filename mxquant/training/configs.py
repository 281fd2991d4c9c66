"""The training recipes. Each config says how a linear layer computes its output and its two backward products."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from mxquant._messages import type_name
from mxquant._pickling import picklable
from mxquant._torchao import AOBaseConfig
from mxquant.config import MXConfig, as_config
from mxquant.formats import Format, block_format, check_choice, named_scale_type
from mxquant.ops.gradients import nvfp4_values, nvfp4_weight
from mxquant.tensor.calls import autocast_dense


class TrainingConfig(AOBaseConfig):
    """What `gradients.linear` needs of a recipe. `axis` is the weight's dimension for the layer's inputs."""

    forward: MXConfig | None  # the config of quantization-aware training, which then computes the output instead
    _rounds_output: ClassVar[bool]  # whether `_output` differs from the dense layer's

    def _output(self, x: Tensor, weight: Tensor, bias: Tensor | None, axis: int) -> Tensor:
        return F.linear(x, autocast_dense(weight).movedim(axis, 1), bias)

    def _gradients(self, grad: Tensor, x: Tensor | None, weight: Tensor, axis: int, of_input: bool) -> list[Tensor]:
        """The input's gradient if `of_input`, and the weight's if `x` is given. The other is an empty tensor."""
        raise NotImplementedError


@picklable
@dataclass(frozen=True, kw_only=True)
class MXTrainingConfig(TrainingConfig):
    """Linear layers keep their dense weights, and compute both backward products from operands in MX blocks of 32.

    The default is the MXFP4 recipe of Tseng, Yu and Park (2025), whose gradients are unbiased. The noise comes from
    torch's default generator, as dropout's does. Ragged blocks are padded. The `state_dict` does not change, and a
    second `quantize_` call changes the options of the layers that it picks. Frozen weights stay frozen.

    In quantization-aware training, which `forward` turns on:

    - `layer.weight` gives the rounded values in the `forward` of a module around the layer, in another of its methods
      that is passed a tensor, and in compiled code. A write such as `weight.clamp_(...)` or `weight.data = ...` goes to
      the dense parameter, and one to a view of it raises an error. Elsewhere, `layer.weight` is the dense parameter.
    - The modules around a layer get subclasses of the same name until it is packed. accelerate's hooks can be added
      before or after, and an optimizer can step inside the backward pass.
    - Weights that are not used by calling a linear layer, such as experts, match the packed model to the bit under
      `no_grad`. With gradients they are a dense rounded copy, which adds up in another order and is kept until the
      backward pass, and their backward products stay dense. Experts with an `activation_dtype` train under
      `torch.compile` only in bfloat16.
    - A stochastic `forward` draws new weights each time, so no one set of them is the final one.
    - Under FSDP's `MixedPrecisionPolicy`, the `param_dtype` copy is rounded, so pack a model of that dtype.

    Args:
        elem_dtype: the operands' element type, by name or as the matching torch dtype.
        stochastic_casting: round each value up or down at random. False rounds to nearest, which is biased.
        hadamard: first rotate both operands by one Hadamard matrix with random signs, which spreads outliers.
        forward: run the forward pass as the model would after `quantize_` with this config or format's name, with a
            straight-through gradient. That covers every weight that it would pack, however the model uses it. None
            leaves the forward pass as it is.

    Raises:
        ValueError: `elem_dtype` is not supported, or a flag is not a bool.
        TypeError: `forward` is not None, an `MXConfig` or a name.
    """

    elem_dtype: str | torch.dtype = "fp4_e2m1"
    stochastic_casting: bool = True
    hadamard: bool = True
    forward: MXConfig | None = None

    _rounds_output = False

    def __post_init__(self) -> None:
        if named_scale_type(self.elem_dtype) == "e4m3":
            raise ValueError(
                f"elem_dtype={self.elem_dtype!r} is not an MX format; use NVFP4TrainingConfig(), or for "
                f"quantization-aware training forward={self.elem_dtype!r}"
            )
        object.__setattr__(self, "elem_dtype", self._format.elem_dtype)
        object.__setattr__(self, "forward", as_config(self.forward, "forward"))
        if self.forward is not None and not isinstance(self.forward, MXConfig):
            raise TypeError(f"forward must be None or an MXConfig, such as MXConfig(), not {type_name(self.forward)}")

    @property
    def _format(self) -> Format:
        # rceil never clips, which would shrink the gradient under either rounding.
        return block_format(
            self.elem_dtype, scale_rounding="rceil", stochastic_casting=self.stochastic_casting, hadamard=self.hadamard
        )

    def _gradients(self, grad: Tensor, x: Tensor | None, weight: Tensor, axis: int, of_input: bool) -> list[Tensor]:
        options = self._format.spec, self.stochastic_casting
        return torch.ops.mxquant.linear_gradients.default(grad, x, weight, axis, of_input, *options)


@picklable
@dataclass(frozen=True, kw_only=True)
class NVFP4TrainingConfig(TrainingConfig):
    """Linear layers keep their dense weights, and compute all three products from NVFP4 operands.

    This is the recipe of "Pretraining Large Language Models with NVFP4" (NVIDIA, arXiv 2509.25149). Inputs and
    gradients are in blocks of 16 along the dimension that each product sums over, and products add up in float32.
    The forward pass is rounded in evaluation too. The noise comes from torch's default generator, as dropout's does.

    Args:
        tiled_weights: scale weights in tiles of 16 x 16, so that the forward and backward passes see the same values.
            False uses blocks of 16, which run along the inputs in one pass and along the outputs in the other.
        hadamard: rotate both operands of the weight's gradient by a 16 x 16 Hadamard matrix with fixed random signs.
        stochastic_casting: round gradients up or down at random, under block scales that are rounded up so that nothing
            clips. Weights and inputs always round to nearest.

    Raises:
        ValueError: a flag is not a bool.
    """

    tiled_weights: bool = True
    hadamard: bool = True
    stochastic_casting: bool = True

    forward = None
    _rounds_output = True

    def __post_init__(self) -> None:
        for name in "tiled_weights", "hadamard", "stochastic_casting":
            check_choice(name, getattr(self, name), (False, True))

    def _output(self, x: Tensor, weight: Tensor, bias: Tensor | None, axis: int) -> Tensor:
        rounded = nvfp4_weight(weight, axis, self.tiled_weights).movedim(axis, 1)
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(nvfp4_values(x), rounded, None if bias is None else bias.float()).to(x.dtype)

    def _gradients(self, grad: Tensor, x: Tensor | None, weight: Tensor, axis: int, of_input: bool) -> list[Tensor]:
        options = self.stochastic_casting, self.hadamard, self.tiled_weights
        return torch.ops.mxquant.nvfp4_gradients.default(grad, x, weight, axis, of_input, *options)
