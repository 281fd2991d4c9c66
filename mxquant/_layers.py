"""Which parameters of a module are weights that can be quantized, and along which dimension its product sums."""

import math
from typing import Any

from torch import nn

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)

# Each weight's rank and blocked dimension. Classes of transformers are matched by name, since it is optional.
_WEIGHT_AXES = {
    "Conv1D": {"weight": (2, 0)},
    # w2 is summed over its rows, but DBRX cuts those into experts by a view, which blocks could not cross.
    "DbrxExpertGLU": {"w1": (2, 1), "v1": (2, 1), "w2": (2, 1)},
    "InklingSharedExperts": {"gate_proj": (3, 2), "up_proj": (3, 2), "down_proj": (3, 2)},
    "JetMoeParallelExperts": {"weight": (3, 2)},
    "Llama4TextExperts": {"gate_up_proj": (3, 1), "down_proj": (3, 1)},
}


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """The module's parameters by name, without those of its children."""
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))


def offloaded_weights(module: nn.Module) -> Any:
    """If accelerate has offloaded the module, the mapping from which its hook reads each tensor; or else None."""
    hook = getattr(module, "_hf_hook", None)
    return next((h.weights_map for h in getattr(hook, "hooks", [hook]) if getattr(h, "offload", False)), None)


def weight_axes(module: nn.Module) -> dict[str, int]:
    """The module's own weights by name, each with the dimension that its blocks should run along."""
    parameters = own_parameters(module)
    return {
        name: axis
        for name, (rank, axis) in _layout(module).items()
        if (weight := parameters.get(name)) is not None and not nn.parameter.is_lazy(weight) and weight.dim() == rank
    }


def kernel_positions(module: nn.Module) -> int:
    """How many rows of blocks each output of the module sums over: 1, except in a convolution."""
    return math.prod(module.kernel_size) if isinstance(module, CONVOLUTIONS) else 1


def _layout(module: nn.Module) -> dict[str, tuple[int, int]]:
    """The rank and the input dimension of each weight that a module of this kind may have."""
    if isinstance(module, nn.Linear) or (isinstance(module, nn.Embedding) and module.max_norm is None):
        return {"weight": (2, 1)}
    if isinstance(module, CONVOLUTIONS):
        return {"weight": (2 + len(module.kernel_size), 1)}
    # transformers' use_experts_implementation sets this on nearly every mixture of experts.
    if isinstance(transposed := getattr(module, "is_transposed", None), bool):
        return dict.fromkeys(("gate_up_proj", "up_proj", "down_proj"), (3, 1 if transposed else 2))
    for cls in type(module).__mro__:
        if cls.__name__ in _WEIGHT_AXES:
            return _WEIGHT_AXES[cls.__name__]
    return {}
