"""TorchScript runs a model with packed weights, but its writer would read their storage, which is a null pointer."""

import functools
from typing import Any

from mxquant import _torch_private
from mxquant.tensor.decoded import DecodedView
from mxquant.tensor.mxtensor import MXTensor


def _refuse_packed(owner: type, name: str) -> None:
    save = getattr(owner, name)

    @functools.wraps(save)
    def checked_save(script: Any, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(value, MXTensor | DecodedView) for value in _torch_private.values_in_script(script)):
            raise TypeError(
                "torch.jit.save cannot store an MXTensor; use torch.export or mxquant.save, or call "
                "mxquant.dequantize_(model) before tracing or scripting it"
            )
        return save(script, *args, **kwargs)

    setattr(owner, name, checked_save)


for _method in _torch_private.script_writers():
    _refuse_packed(*_method)
