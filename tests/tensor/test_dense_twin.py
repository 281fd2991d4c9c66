"""Random views, copies, writes, pickles and products, each done to an MXTensor and to its dense twin."""

import copy
import io
import os
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from mxquant import MXTensor
from mxquant.formats import ELEMENTS, Q5_0, Format
from mxquant.tensor import cast

pytestmark = pytest.mark.filterwarnings("ignore:.*has no packed form")

FORMATS = st.one_of(
    st.builds(Format, st.sampled_from(list(ELEMENTS)), st.sampled_from([16, 32]), hadamard=st.booleans()),
    st.just(Q5_0),
    st.sampled_from([Format("fp4_e2m1", 16, "e4m3", "nearest", hadamard) for hadamard in (False, True)]),
    st.just(Format("fp4_e2m1", 16, "e4m3", "nearest", rowwise=True)),
    st.sampled_from([Format("fp8_e4m3", 32, scales, "nearest") for scales in ("row", "tensor")]),
)
MODES = st.sampled_from([torch.enable_grad, torch.no_grad, torch.inference_mode])
NUMBERS = st.integers(0, 11)  # Each op reduces these to dimensions and positions that suit its tensor.
BOUNDS = [None, 0, 1, 2, 16, 32, -1, 5, 33, 48, -16, 64]


def along(t, dim, index):
    return (slice(None),) * (dim % t.dim()) + (index,)


# Each takes a tensor of at least one dimension and three numbers.
DERIVED = {
    "detach": lambda t, a, b, c: t.detach(),
    "data": lambda t, a, b, c: t.data,
    "transpose": lambda t, a, b, c: t.transpose(a % t.dim(), b % t.dim()),
    "t": lambda t, a, b, c: t.t() if t.dim() < 3 else t.movedim(0, -1),
    "select": lambda t, a, b, c: t[along(t, a, b % 3 - 1)],
    "slice": lambda t, a, b, c: t[along(t, a, slice(BOUNDS[b], BOUNDS[c]))],
    "step": lambda t, a, b, c: t[along(t, a, slice(b % 2, None, 2))],
    "narrow": lambda t, a, b, c: t.narrow(a % t.dim(), 0, min(b, t.size(a % t.dim()))),
    "split": lambda t, a, b, c: t.split([1, 2, 16, 32][b % 4], a % t.dim())[c % 2 - 1],
    "unbind": lambda t, a, b, c: t.unbind(a % t.dim())[-1],
    "unsqueeze": lambda t, a, b, c: t.unsqueeze(a % (t.dim() + 1)),
    "squeeze": lambda t, a, b, c: t.squeeze(),
    "expand": lambda t, a, b, c: t.expand([2 if size == 1 else size for size in t.shape]),
    "diagonal": lambda t, a, b, c: t.diagonal(),
    "view": lambda t, a, b, c: t.view(-1, t.size(-1)) if a % 2 else t.view(-1),
    "unflatten": lambda t, a, b, c: t.unflatten(a % t.dim(), (2, -1)),
    "reshape": lambda t, a, b, c: t.reshape(-1, t.size(a % t.dim())),
    "flatten": lambda t, a, b, c: t.flatten(a % t.dim(), b % t.dim()),
    "contiguous": lambda t, a, b, c: t.contiguous(),
    "clone": lambda t, a, b, c: t.clone(),
    "to": lambda t, a, b, c: t.to("cpu", copy=bool(a % 2)),
    "shallow copy": lambda t, a, b, c: copy.copy(t),
    "cat": lambda t, a, b, c: torch.cat([t, t[along(t, a, slice(BOUNDS[b], None))]], a % t.dim()).contiguous(),
    "stack": lambda t, a, b, c: torch.stack([t, t], a % t.dim()).contiguous(),
    "index": lambda t, a, b, c: t[along(t, a, torch.tensor([-1, 0]))].contiguous(),
    "pad": lambda t, a, b, c: F.pad(t, (0, 0) * (t.dim() - 1) + (0, b)).contiguous(),
    "negate": lambda t, a, b, c: (-t).contiguous(),
    "zeros": lambda t, a, b, c: t.new_zeros(t.shape) if a % 2 else torch.zeros_like(t),
}
WHOLE_WRITES = {
    "copy_": lambda t, x: t.copy_(x),
    "setitem": lambda t, x: t.__setitem__(..., x),
    "add_": lambda t, x: t.add_(x),
    "div_": lambda t, x: t.div_(4),
    "zero_": lambda t, x: t.zero_(),
    "out": lambda t, x: torch.sub(x, t, out=t),
    "foreach": lambda t, x: torch._foreach_add_([t], [x]),
}
PARTIAL_WRITES = {
    "index_put_": lambda t, x, mask: t.__setitem__(mask, x[mask]),
    "masked_fill_": lambda t, x, mask: t.masked_fill_(mask, 0),
}


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def values(t):
    return torch.empty(t.shape, dtype=t.dtype).copy_(t)


def rounded_in_place(t, wanted):
    """What `wanted` becomes if it is quantized together with the values that lie around `t`."""
    source = getattr(t, "source", t)
    whole = torch.empty_strided(source.shape, source.stride(), dtype=t.dtype).copy_(source)
    part = whole.as_strided(t.shape, t.stride(), getattr(t, "offset", 0)).copy_(wanted)
    whole.copy_(cast(whole, source.format, source.axis))
    return part


def overlaps_itself(t):
    return any(size > 1 and stride == 0 for size, stride in zip(t.shape, t.stride(), strict=True))


class DenseTwin(RuleBasedStateMachine):
    """`pairs` holds tensors with their twins, which alias each other in whatever way torch's dense tensors do."""

    @initialize(
        format=FORMATS,
        shape=st.lists(st.sampled_from([2, 3, 1, 4, 0]), max_size=2),
        length=st.sampled_from([64, 40, 32, 70, 16, 5, 1, 0]),
        axis=NUMBERS,
        dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    )
    def start(self, format, shape, length, axis, dtype):
        torch.manual_seed(0)
        axis %= len(shape) + 1
        t = cast(torch.randn(*shape[:axis], length, *shape[axis:]).to(dtype), format, axis)
        if format.rowwise:
            t.tensor_scale.mul_(0.5 + torch.rand(t.tensor_scale.shape))
        self.pairs = [(t, t.dequantize())]

    def pick(self, which):
        return self.pairs[-1 - which % len(self.pairs)]

    @rule(
        which=NUMBERS,
        steps=st.lists(st.tuples(st.sampled_from(list(DERIVED)), *[NUMBERS] * 3), min_size=1, max_size=3),
        mode=MODES,
    )
    def derive(self, which, steps, mode):
        t, twin = self.pick(which)
        for name, *numbers in steps:
            try:
                with mode():
                    twin = DERIVED[name](twin, *numbers)
            except (RuntimeError, IndexError, ZeroDivisionError):
                return
            with mode():
                t = DERIVED[name](t, *numbers)
            if twin.numel() < 5000:
                self.pairs.append((t, twin))

    @rule(route=st.sampled_from([copy.deepcopy, saved_and_loaded, lambda value: pickle.loads(pickle.dumps(value))]))
    def serialize(self, route):
        # Plain pickle makes the twins of two tensors one object only if they were, and so it must be for ours.
        pairs = {id(twin): (t, twin) for t, twin in self.pairs}.values()
        self.pairs = route(list({id(t): (t, twin) for t, twin in pairs}.values()))

    def write(self, t, twin, op, mode, mask=None):
        """Do `op` to `t`. It must be refused, or give what it gives a dense tensor, rounded."""
        if overlaps_itself(twin):
            return
        op(wanted := twin.clone())
        rounded = None if type(t) is torch.Tensor else rounded_in_place(t, wanted)
        with (torch.inference_mode if t.is_inference() or twin.is_inference() else mode)():
            try:
                op(t)
            except ValueError as error:
                assert "shares a scale" in str(error)
                assert mask is not None or not isinstance(t, MXTensor) or t.format.scale_type != "e8m0"
                return
            except NotImplementedError as error:
                assert "would undo most of this write" in str(error)
                return
            got = values(t)
            if type(t) is torch.Tensor:
                assert torch.equal(got, wanted)
            elif isinstance(t, MXTensor) and mask is None:
                unchanged = torch.allclose(wanted, twin, rtol=max(torch.finfo(t.dtype).eps, 1e-6), atol=0)
                assert torch.equal(got, twin if unchanged else cast(wanted, t.format, t.axis).dequantize())
            else:
                assert ((got == rounded) | ((got == twin) & (wanted == twin))).all()
            twin.copy_(got if mask is None else got.where(mask, twin))

    @rule(which=NUMBERS, name=st.sampled_from(list(WHOLE_WRITES)), size=st.sampled_from([100, 1, 0.01]), mode=MODES)
    def write_whole(self, which, name, size, mode):
        t, twin = self.pick(which)
        x = size * torch.randn(t.shape).to(t.dtype)
        self.write(t, twin, lambda t: WHOLE_WRITES[name](t, x), mode)

    @rule(which=NUMBERS, name=st.sampled_from(list(PARTIAL_WRITES)), dim=NUMBERS, mode=MODES)
    def write_part(self, which, name, dim, mode):
        t, twin = self.pick(which)
        if t.dim():
            x, mask = 10 * torch.randn(t.shape).to(t.dtype), torch.zeros(t.shape, dtype=torch.bool)
            mask[along(t, dim, slice(1))] = True
            self.write(t, twin, lambda t: PARTIAL_WRITES[name](t, x, mask), mode, mask)

    @rule(which=NUMBERS, left=st.booleans(), mode=MODES)
    def multiply(self, which, left, mode):
        t, twin = self.pick(which)
        if t.dim() and t.dtype == torch.float32:
            x = torch.randn(t.size(-1), 3) if left else torch.randn(3, t.size(-min(2, t.dim())))
            with mode():
                got, wanted = (t @ x, twin @ x) if left else (x @ t, x @ twin)
            largest = float(twin.abs().max()) if twin.numel() else 0
            torch.testing.assert_close(got, wanted, rtol=0, atol=0.01 * largest + 1e-6)

    @invariant()
    def each_tensor_equals_its_twin(self):
        for t, twin in self.pairs:
            assert t.is_contiguous() == twin.is_contiguous()
            assert torch.equal(values(t), twin)


TestDenseTwin = DenseTwin.TestCase
TestDenseTwin.settings = settings(
    max_examples=40 * int(os.environ.get("MXQUANT_TEST_EXAMPLES", "1")),
    stateful_step_count=12,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
