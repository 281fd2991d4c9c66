"""Inputs and comparisons that several test files use."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mxquant import MXTensor, backends, ops
from mxquant.formats import Packed


def blk(*values, dtype=torch.float32):
    """A block of 32: the values, then zeros."""
    return torch.tensor([*values, *[0.0] * (32 - len(values))], dtype=dtype)


def every_value(dtype):
    """All 65,536 bit patterns of a 16-bit dtype."""
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def wild(rows, length, dtype=torch.float32):
    """Rows at scales all over the dtype's range, with ties, zeros of both signs, subnormals, extremes, Inf and NaN."""
    info = torch.finfo(dtype)
    span = 140 if info.max > 1e6 else 20
    x = torch.randn(rows, length, dtype=torch.float64) * 2.0 ** -torch.randint(0, 6, (rows, length))
    x[::2] = (x[::2] * 32).round() / 32
    x = (x * 2.0 ** torch.randint(-span, span - 8, (rows, 1)).double()).clamp(info.min, info.max).to(dtype)
    specials = [0.0, -0.0, info.max, info.min, info.tiny / 2, float("inf"), float("-inf"), float("nan")]
    if x.numel() > 64:
        x.view(-1)[torch.randperm(x.numel())[: len(specials)]] = torch.tensor(specials, dtype=dtype)
    return x


def moved(packed, device):
    return Packed(*(None if part is None else part.to(device) for part in packed[:3]), *packed[3:])


def guarded(like, device, shift=0):
    """A copy of `like` that starts `shift` bytes past an aligned address, and a check of the bytes around it."""
    guard, start, end = 0xA5, 256 + shift, 256 + shift + like.nbytes
    memory = torch.full((like.nbytes + 512,), guard, dtype=torch.uint8, device=device)
    inside = memory[start:end].view(like.dtype).view(like.shape).copy_(like)
    return inside, lambda: bool((memory[:start] == guard).all() and (memory[end:] == guard).all())


def by_reference(function, *args, **kwargs):
    with backends.use(backends.REFERENCE):
        return function(*args, **kwargs)


def seeded_cast(x, format, stochastic=False, signs=None, seed=1):
    return ops.cast(x, format, stochastic, torch.Generator().manual_seed(seed), signs)


def assert_same_bits(actual, expected, label=""):
    """Equal to the bit, except that any NaN matches any other."""
    actual, expected = actual.cpu(), expected.cpu()
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    same = actual == expected
    if actual.is_floating_point():
        same = (same & (actual.signbit() == expected.signbit())) | (actual.isnan() & expected.isnan())
    assert same.all(), (
        f"{label}: {actual[~same][:4]} instead of {expected[~same][:4]} at {(~same).nonzero()[:4].tolist()}"
    )


def assert_same_packed(actual, expected):
    for name in ("scale", "qdata") + (() if expected.tensor_scale is None else ("tensor_scale",)):
        assert_same_bits(getattr(actual, name), getattr(expected, name), f"{name} of {expected.format.spec}")


def relative_error(actual, expected):
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return float((actual - expected).norm() / expected.norm())


class Recorder(TorchDispatchMode):
    """Lists each op that runs, and whether it was given an MXTensor."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func, any(isinstance(arg, MXTensor) for arg in args)))
        return func(*args, **(kwargs or {}))


def with_lora(peft, model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", **options}))
