"""What accelerate and diffusers expect of a parameter that they move between devices."""

from typing import Any

from torch import Tensor

from mxquant.tensor.dispatch import overrides
from mxquant.tensor.integrations.callers import STAGING, called_by
from mxquant.tensor.mxtensor import MXTensor

_UNMAPPED = 1 << 62  # No processor or GPU has memory at an address with this bit.


@overrides(Tensor.data_ptr)
def _data_ptr(func: Any, t: MXTensor) -> int:
    """accelerate and PEFT treat tensors at one address as tied, and torch gives every wrapper subclass address 0.

    This number identifies the packed bytes, but a kernel that reads it as dense values faults, as it does at 0.
    A distributed checkpoint still gets 0, by which it knows to stage the parts and not the wrapper's storage.
    """
    address = 0 if called_by(STAGING) else t.qdata.data_ptr()
    return address and address | _UNMAPPED


class _PartNames:
    """torchao's list of a subclass's inner tensors, which diffusers reads from the class to offload on a stream."""

    def __get__(self, t: MXTensor | None, owner: type) -> list[str]:
        if t is None:
            return ["qdata", "_scale"]
        # torchao's saver mistakes us for its own MXTensor, and reads this first. The error keeps `hasattr` False.
        raise AttributeError(
            "torchao's safetensors format, which TorchAoConfig selects, cannot hold mxquant's MXTensor; save the model "
            "with mxquant.hf.save(model, folder), or for save_pretrained, load it with mxquant.hf.load(name, config). "
            "For a diffusers model, use mxquant.save or save_pretrained(folder, safe_serialization=False)"
        )


MXTensor.tensor_data_names = _PartNames()
MXTensor.optional_tensor_data_names = ["tensor_scale"]
