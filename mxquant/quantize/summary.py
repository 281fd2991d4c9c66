"""What `quantize_` reports: which weights it packed, which it left and why, and the sizes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mxquant._messages import format_bytes, lines_by_reason
from mxquant._pickling import picklable
from mxquant.quantize.choosing import Plan
from mxquant.tensor import tie_key


@picklable
@dataclass(frozen=True, repr=False)
class Summary:
    """What `quantize_` did. Sizes cover the model's parameters and buffers, with tied ones counted once."""

    quantized: tuple[str, ...]  # names of parameters
    skipped: dict[str, str]  # the reason for each other parameter of two or more dimensions, by name
    bytes_before: int
    bytes_after: int
    bits_per_weight: float  # of the quantized weights, scales and padding included

    def __repr__(self) -> str:
        count = len(self.quantized)
        bits = f" to {self.bits_per_weight:.2f} bits a value" if count else ""
        sizes = f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)}"
        headline = f"Quantized {count} weight{'' if count == 1 else 's'}{bits}: {sizes}"
        return "\n".join([headline, *lines_by_reason("Skipped", self.skipped)])


def summarize(model: nn.Module, done: Plan, bytes_before: int) -> Summary:
    """The summary of a plan whose targets have all been installed."""
    bits = bits_per_weight([target.weight for target in done.targets])
    return Summary(tuple(target.fqn for target in done.targets), done.skipped, bytes_before, model_bytes(model), bits)


def bits_per_weight(weights: Sequence[Tensor]) -> float:
    """The mean size of a value, scales and padding included."""
    return 8 * sum(weight.nbytes for weight in weights) / max(1, sum(weight.numel() for weight in weights))


def model_bytes(model: nn.Module) -> int:
    """The size of the parameters and buffers, with tied ones counted once."""
    tensors = {tie_key(t): t for t in itertools.chain(model.parameters(), model.buffers())}
    return sum(t.numel() * t.element_size() if t.is_sparse else t.nbytes for t in tensors.values() if not is_lazy(t))
