"""Packed weights that a `device_map` sends to disk. transformers stores plain tensors, so it is given their bytes."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate.utils import OffloadedWeightsLoader
from torch import Tensor, nn
from transformers.integrations.accelerate import get_device, offload_weight

from mxquant._layers import offloaded_weights
from mxquant._pickling import picklable
from mxquant.formats import Packed
from mxquant.hf.folder.names import set_tensor
from mxquant.hf.models.packing import Packer
from mxquant.tensor import MXTensor, wrap


@picklable
class _PackedFiles(Mapping[str, MXTensor]):
    """Reads each weight when it is asked for. `layouts` has a meta tensor of the same format and shape for each."""

    def __init__(self, layouts: dict[str, MXTensor], files: Mapping[str, Tensor]) -> None:
        self.layouts, self.files = layouts, files

    def __getitem__(self, name: str) -> MXTensor:
        layout = self.layouts[name]
        parts = layout._parts()
        qdata, *scales = self.files[name].split([part.nbytes for part in parts])
        pieces = [qdata, *(scale.clone() for scale in scales)]  # The copy aligns float32 scales.
        values = [piece.view(part.dtype).view(part.shape) for piece, part in zip(pieces, parts, strict=True)]
        return wrap(Packed(*values, *layout.packed[len(values) :]), layout.dtype, layout.axis, layout.activations)

    def __contains__(self, name: object) -> bool:
        return name in self.layouts

    def __iter__(self) -> Iterator[str]:
        return iter(self.layouts)

    def __len__(self) -> int:
        return len(self.layouts)


class DiskOffload:
    """Offloads packed weights during one call of `from_pretrained` whose `device_map` names "disk"."""

    def __init__(self, device_map: dict[str, Any]) -> None:
        self.device_map = device_map
        self.layouts: dict[str, MXTensor] = {}

    def is_offloaded(self, name: str) -> bool:
        return get_device(self.device_map, name) == "disk"

    def storable(self, name: str, tensor: Tensor) -> Tensor:
        """What transformers should be given for a tensor that was read: a packed one's bytes, if it goes to disk."""
        if not isinstance(tensor, MXTensor) or not self.is_offloaded(name):
            return tensor
        self.layouts[name] = tensor.detach().to("meta")
        return torch.cat([part.flatten().view(torch.uint8) for part in tensor._parts()]).cpu()

    def finish(self, model: Any, packer: Packer | None) -> None:
        """Once accelerate has hooked the model: pack the weights that were offloaded dense, and load all as packed."""
        loader = next((w.dataset for w in map(offloaded_weights, model.modules()) if w is not None), None)
        if loader is None:
            return
        ties = {name: source for name, source in model.all_tied_weights_keys.items() if source in loader.index}
        if packer is not None:
            self._pack(model, packer, loader, [name for name in packer.expected if name not in ties])
        for name, layout in self.layouts.items():
            set_tensor(model, name, nn.Parameter(layout.detach(), requires_grad=False))
        for name, source in ties.items():
            loader.index[name] = loader.index[source]
            set_tensor(model, name, model.get_parameter_or_buffer(source))
            if source in self.layouts:
                self.layouts[name] = self.layouts[source]
        files = OffloadedWeightsLoader(index=loader.index, device=loader.device)
        loader.state_dict = ChainMap(loader.state_dict, _PackedFiles(self.layouts, files))  # type: ignore[arg-type]

    def _pack(self, model: Any, packer: Packer, loader: Any, names: list[str]) -> None:
        """Replace the dense files of `names` by packed ones. A weight stays in memory until its group is complete."""
        held: list[str] = []
        for name in names:
            if name in loader.index and name not in self.layouts:
                set_tensor(model, name, nn.Parameter(packer.pack(name, loader[name]), requires_grad=False))
                held.append(name)
            for ready in [name for name in held if isinstance(model.get_parameter(name), MXTensor)]:
                data = self.storable(ready, model.get_parameter(ready))
                offload_weight(data, ready, loader.save_folder, loader.index)
                set_tensor(model, ready, nn.Parameter(self.layouts[ready].detach(), requires_grad=False))
                held.remove(ready)
