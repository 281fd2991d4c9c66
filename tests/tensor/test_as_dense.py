"""An MXTensor acts as the dense tensor of its values would, or raises."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tiny_models import IDS, logits, tiny
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from mxquant import Float8Config, MXConfig, MXTensor, dequantize_, quantize_
from mxquant.config import quantize_weight
from mxquant.tensor import packed_only

pytestmark = pytest.mark.filterwarnings("ignore:.*has no packed form")

NVFP4 = MXConfig(round_scales_to_power_of_2=False)
MODES = [torch.enable_grad, torch.inference_mode]


def mx(*shape):
    return MXTensor.from_hp(torch.randn(shape))


def nv(*shape):
    return quantize_weight(torch.randn(shape), NVFP4)


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **options)


READS = {
    "sub": lambda t: t - torch.ones(70),
    "mean": lambda t: t.mean(),
    "max": lambda t: t.max(1),
    "element": lambda t: t[0, 0],
    "item": lambda t: t[1, 2].item(),
    "allclose": lambda t: torch.allclose(t, t + 1e-9),
    "tolist": lambda t: t.tolist(),
    "column tolist": lambda t: t[:, 3].tolist(),
    "array": lambda t: np.array(t).tolist(),
    "format": lambda t: float(f"{t[0, 1]:.3f}"),
    "detach_": lambda t: t.detach_() + 1,
    "double": lambda t: t.double(),
    "cut blocks": lambda t: t[:, 1:33],
    "step": lambda t: t[:, ::2],
    "index": lambda t: t[:, torch.tensor([1])],
    "flatten": lambda t: t.flatten(),
    "view": lambda t: t.view(70, 4),
    "unfold": lambda t: t.unfold(1, 4, 2),
    "cat ragged": lambda t: torch.cat([t, t], 1),
    "cat dense": lambda t: torch.cat([torch.ones(1, 70), t]),
    "cat formats": lambda t: torch.cat([t, MXTensor.from_hp(torch.ones(1, 70), "fp4_e3m0")]),
    "cat axes": lambda t: torch.cat([t, MXTensor.from_hp(torch.ones(1, 70), axis=0)]),
    "out": lambda t: torch.neg(t, out=torch.empty(0)),
    "into dense": lambda t: torch.ones(4, 70).add_(t),
    "foreach": lambda t: torch._foreach_norm([t, t[0]]),
    "transposed convolution": lambda t: F.conv_transpose1d(torch.ones(1, len(t), 2), t[..., None]),
}


@pytest.mark.parametrize("name", READS)
def test_reads_get_the_dense_values_and_warn_once(name):
    for mode in MODES:
        t = mx(4, 70)
        wanted = READS[name](t.dequantize())
        with mode(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                torch.testing.assert_close(READS[name](t), wanted, rtol=0, atol=0)
        assert sum("has no packed form" in str(warning.message) for warning in caught) == 1


def test_gradients_pass_through_the_fallback():
    t, x = mx(4, 70), torch.ones(4, 70, requires_grad=True)
    ((x * t).sum() + (x[:, :5] @ t[:, 1:6].t()).sum()).backward()
    assert torch.allclose(x.grad, t.dequantize() + F.pad(t.dequantize()[:, 1:6].sum(0), (0, 65)))


@pytest.mark.parametrize(
    "op",
    [
        lambda t: t.numpy(),
        lambda t: t[0, :3].numpy(),
        lambda t: t.view(torch.int32),
        lambda t: t.t_(),
        lambda t: t.resize_(2, 70),
        lambda t: t.apply_(abs),
        lambda t: t.fill_diagonal_(0),
        lambda t: torch.empty(0).set_(t),
        lambda t: torch.from_dlpack(t),
    ],
)
@pytest.mark.parametrize("mode", MODES)
def test_what_needs_dense_memory_points_to_dequantize(op, mode):
    t = mx(4, 70)
    before = t.dequantize()
    with mode(), pytest.raises(NotImplementedError, match=r"dequantize\(\)"):
        op(t)
    assert torch.equal(t, before)


def test_a_copy_for_numpy_cannot_be_mistaken_for_a_view():
    with pytest.raises(ValueError, match="read-only"):
        mx(4, 70).numpy(force=True)[0] = 0


def test_the_fallback_can_be_forbidden():
    for op in READS["sub"], READS["view"]:
        with packed_only(), pytest.raises(NotImplementedError, match="MXTensor does not support"):
            op(mx(4, 70))


@pytest.mark.filterwarnings("error")
def test_factories_are_dense():
    weight, x = nn.Parameter(nv(4, 64), requires_grad=False), torch.randn(4, 64)
    new = [weight.new_zeros(4, 64), weight.new_empty(4, 64), weight.new_full((4, 64), 2), weight.new_tensor(x.tolist())]
    like = [factory(weight) for factory in (torch.zeros_like, torch.empty_like, torch.ones_like, torch.randn_like)]
    for h in *new, *like, weight[0, 0].new_ones(4, 64):
        h[:] = x
        assert type(h) is torch.Tensor and torch.equal(h, x)


def test_what_would_copy_a_dense_tensor_copies():
    t = nv(3, 2, 32)
    before = t.dequantize()
    t.transpose(0, 1).reshape(6, 32).copy_(100 * torch.randn(6, 32))
    t[0].t().contiguous().copy_(torch.zeros(32, 2))
    assert torch.equal(t, before)


def test_a_view_that_cuts_blocks_is_still_an_alias():
    t, x = mx(4, 64), torch.randn(4, 64)
    column, flat = t[:, 3], t.view(-1)
    flat.copy_(x.flatten())
    assert torch.equal(t, MXTensor.from_hp(x)) and torch.equal(column, t.dequantize()[:, 3])
    t.fill_(4)
    t[1, 2] = 1.5
    assert t.dequantize().sum() == 4 * 255 + 1.5
    with pytest.raises(ValueError, match="shares a scale with other values"):
        t[1, 3] = 1000
    assert t.dequantize().sum() == 4 * 255 + 1.5


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_in_place_ops_quantize_into_the_same_memory(mode):
    weight, x = nn.Parameter(nv(4, 70), requires_grad=False), torch.randn(4, 70)
    parts = [(part, part.data_ptr()) for part in weight.packed[:3]]
    for op in lambda t: t.div_(3), lambda t: t.add_(x), lambda t: torch.mul(x, t, out=t), lambda t: t.clamp_(0):
        wanted = quantize_weight(op(weight.dequantize()), NVFP4)
        with mode():
            assert op(weight) is weight
        assert torch.equal(weight, wanted)
    assert all(now is part and now.data_ptr() == at for now, (part, at) in zip(weight.packed, parts, strict=False))


def test_foreach_copy_moves_bytes_as_copy_does():
    t, source = (quantize_weight(torch.randn(4, 70), MXConfig(hadamard=True)) for _ in range(2))
    torch._foreach_copy_([t], [source])
    assert torch.equal(t.qdata, source.qdata) and torch.equal(t, source)


def test_foreach_ops_see_their_earlier_writes_to_an_alias():
    t = mx(4, 64)
    for x in t, (dense := t.dequantize()):
        torch._foreach_mul_([x, x.t(), x[0]], [2, 4, 0.5])
        torch._foreach_addcmul_([x[0], x[1]], [x[0], x[1]], [torch.ones(64)] * 2, torch.tensor([1.0, 3.0]))
    assert torch.equal(t, dense)


def test_a_view_that_cuts_blocks_can_be_a_parameter():
    weight = nn.Parameter(mx(4, 64)[:, 1:33], requires_grad=False)
    assert not weight.is_shared() and weight.share_memory_().is_shared()
    for restored in copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)):
        assert isinstance(restored, nn.Parameter) and not restored.requires_grad and torch.equal(restored, weight)


def test_cat_keeps_a_tensor_scale_only_if_all_rows_have_it():
    first, second = (quantize_weight(torch.randn(2, 64), Float8Config(granularity="tensor")) for _ in range(2))
    assert torch.cat([first[:0], first, first]).format.scale_type == "tensor"
    assert torch.cat([first[:0], first, second]).format.scale_type == "row"


def test_indexed_writes_leave_other_rows_alone():
    rows, x = torch.tensor([0, 2]), 100 * torch.randn(2, 64)
    for config in MXConfig(hadamard=True), Float8Config():
        t = quantize_weight(torch.randn(4, 64), config)
        wanted = t.dequantize().index_copy_(0, rows, quantize_weight(x, config).dequantize())
        t[rows] = x
        assert torch.equal(t, wanted)
    t = nv(4, 64)
    wanted = t.dequantize()
    with pytest.raises(ValueError, match="shares a scale"):
        t.index_copy_(0, rows, x)
    t[1] = wanted[1] = 0
    assert torch.equal(t, wanted)


def test_products_into_a_given_tensor_round_activations_too():
    weight, x = quantize_weight(torch.randn(8, 64), MXConfig(activation_dtype="fp4_e2m1")).t(), torch.randn(3, 64)
    for got in torch.mm(x, weight, out=torch.empty(0)), torch.zeros(3, 8).addmm_(x, weight):
        torch.testing.assert_close(got, x @ weight)


@pytest.mark.parametrize("config", [NVFP4, Float8Config()])
def test_a_shared_scale_is_guarded_after_deepcopy_and_under_compile(config):
    t, x = quantize_weight(torch.randn(2, 64), config), torch.full((2, 32), 100.0)
    before = t.dequantize()
    whole, part = copy.deepcopy([t, t[:, :32]])
    for write in part.copy_, lambda x: compiled(lambda part, x: part.copy_(x))(t[:, :32].detach(), x):
        with pytest.raises(ValueError, match="shares a scale"):
            write(x)
    first, second = pickle.loads(pickle.dumps([t, t[:1]]))
    first.fill_(100)
    assert torch.equal(whole, before) and torch.equal(t, before) and torch.equal(second, before[:1])


def test_compiled_reads_writes_and_aliases():
    def function(t, x):
        t.mul_(2)
        t.t().contiguous().zero_()
        return (t - x).mean() + t[0, 0] + t.view(-1)[5:9].sum(), torch.zeros_like(t), t[:, 3].clone()

    t, x = mx(4, 64), torch.randn(4, 64)
    dense = t.dequantize()
    got, wanted = compiled(function, fullgraph=True)(t, x), function(dense, x)
    torch.testing.assert_close([t, *got], [dense, *wanted])
    for view in compiled(lambda t: (t.t(), t[1:], t[:, 3]), fullgraph=True)(t):
        assert (t.fill_(4).dequantize() == 4).all() and (view == 4).all() and not (t.zero_().any() or view.any())


def test_a_compiled_write_to_inputs_that_alias_is_refused():
    def function(t, row):
        t.zero_()
        return row.dequantize()

    t = mx(4, 64)
    assert torch.equal(compiled(lambda t, row: t + row, fullgraph=True)(t, t[0].detach()), t + t[0])
    for row in t[0].detach(), t[:, 3].detach():
        with pytest.raises(torch._dynamo.exc.BackendCompilerFailed):
            compiled(function)(t, row)


def test_a_view_of_a_written_input_is_an_alias_after_a_graph_break():
    def function(t):
        t.mul_(2)
        t[0].zero_()  # Checking the shared scale breaks the graph, which then has to return the view.

    t = nv(4, 64)
    function(wanted := t.clone())
    compiled(function)(t)
    assert torch.equal(t, wanted) and not t.dequantize()[0].any()


def test_methods_that_break_the_graph_act_as_they_do_eagerly():
    def function(t, other):
        t.data = other
        return t.tolist(), t[:, 3].tolist()

    t, other = mx(4, 64), mx(2, 64)
    assert compiled(function)(t, other) == (other.tolist(), other[:, 3].tolist())
    assert torch.equal(t, other)


def test_rwkv_rescales_its_weights_in_place(oracle):
    transformers = oracle("transformers")
    config = transformers.RwkvConfig(vocab_size=96, hidden_size=64, num_hidden_layers=2, rescale_every=1)
    model = transformers.RwkvForCausalLM(config).eval()
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.2)
    quantize_(model, MXConfig())
    dequantize_(dense := copy.deepcopy(model))
    torch.testing.assert_close(logits(model), logits(dense), rtol=0, atol=1e-3)


@pytest.mark.parametrize("tied", [False, True])
def test_resizing_packed_embeddings_keeps_the_old_rows(hf, tied):
    model = tiny("llama", torch.float32, tie_word_embeddings=tied)
    quantize_(model, NVFP4, lambda module, fqn: isinstance(module, nn.Linear | nn.Embedding))
    before = logits(model)
    with pytest.warns(UserWarning, match="is dense now"):
        model.resize_token_embeddings(100)
    assert logits(model).shape[-1] == 100 and (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    torch.testing.assert_close(logits(model)[..., :96], before, rtol=0, atol=1e-3)


def test_an_unfrozen_weight_runs_but_does_not_train():
    quantize_(layer := nn.Linear(64, 4), MXConfig())
    before = layer(x := torch.randn(3, 64))
    torch.testing.assert_close(after := layer.requires_grad_()(x), before, rtol=0, atol=1e-3)
    with pytest.raises(RuntimeError, match=r"not trainable.*dequantize_"):
        after.sum().backward()
    layer.weight.requires_grad = False
    layer(x).sum().backward()
    assert layer.weight.grad is None and layer.bias.grad is not None


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}, None])
def test_a_weight_that_requires_grad_by_default_passes_gradients_but_refuses_a_step(options):
    weight, x = nn.Parameter(mx(4, 64)), torch.randn(3, 64, requires_grad=True)
    before = weight.dequantize()
    F.linear(x, weight).sum().backward()
    torch.testing.assert_close(x.grad[0], before.sum(0))
    with pytest.raises(RuntimeError, match="not trainable"):
        weight.data.sub_(weight.grad) if options is None else torch.optim.AdamW([weight], **options).step()
    assert torch.equal(weight, before)


@pytest.mark.slow
def test_unfrozen_experts_are_refused_when_compiled(hf):
    quantize_(model := tiny("mixtral", torch.float32), MXConfig())
    with pytest.raises(RuntimeError, match="not trainable"):
        compiled(model.requires_grad_())(IDS, labels=IDS).loss.backward()


def test_other_subclasses_still_see_the_ops_that_we_intercept():
    class Spy(TwoTensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args, kwargs):
            return torch.tensor(7) if func is torch.ops.aten.flatten_dense_tensors.default else NotImplemented

    with torch.inference_mode():
        assert torch._utils._flatten_dense_tensors([Spy(torch.ones(2), torch.ones(2))]) == 7
    first, second = (TwoTensor(torch.ones(2), torch.ones(2)) for _ in range(2))
    assert torch._has_compatible_shallow_copy_type(first, second)
    assert torch._utils._flatten_dense_tensors([first, second]).b.shape == (4,)
