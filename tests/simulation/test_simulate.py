"""`simulate`, against models whose operands are rounded by hand."""

import copy
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import relative_error
from tiny_models import IDS, logits, snapshot, tiny
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from mxquant import CustomFormat, MXConfig, MXTrainingConfig, fake_quantize, quantize_, simulate

W, A, Q, G = (
    CustomFormat("int4", 8),
    CustomFormat("e3m1", 4, "float16"),
    CustomFormat("e2m2", 4),
    CustomFormat("e4m1", 6),
)
EXACT = CustomFormat("e7m23")
ALL = dict(weights=W, activations=A, attention=Q, gradients=G)


class Calls(nn.Module):
    """A module whose forward is `fn(self, *inputs)`."""

    def __init__(self, fn, **parts):
        super().__init__()
        self.fn = fn
        for name, part in parts.items():
            setattr(self, name, part if isinstance(part, nn.Module) else nn.Parameter(part))

    def forward(self, *inputs):
        return self.fn(self, *inputs)


def rounded(x, format, axis=-1):
    return fake_quantize(x, format, axis=axis)


def gradients(model):
    return [p.grad.clone() for p in model.parameters() if p.grad is not None]


@pytest.mark.parametrize(
    "product",
    [
        lambda m, x: F.linear(x, weight=m.w),
        lambda m, x: x @ m.w.T,
        lambda m, x: (m.w.float() @ x.flatten(0, 1).T).T.view(3, 5, 10),
        lambda m, x: torch.einsum("oi,bti->bto", m.w, x),
        lambda m, x: torch.addmm(torch.zeros(10), x.flatten(0, 1), m.w.t()).view(3, 5, 10),
        lambda m, x: torch.tensordot(x.unflatten(-1, (4, 5)), m.w.view(10, 4, 5), ([2, 3], [1, 2])),
    ],
)
def test_each_of_a_layer_s_three_products_rounds_along_its_own_sum(product):
    model, x, grad = Calls(product, w=torch.randn(10, 20)), torch.randn(3, 5, 20), torch.randn(3, 5, 10)
    w, tokens, rows = model.w.detach(), x.flatten(0, 1), grad.flatten(0, 1)
    with simulate(model, W, A, gradients=G) as simulation:
        out = model(x.requires_grad_())
    out.backward(grad)
    assert_close(out, rounded(x, A) @ rounded(w, W).T)
    assert_close(x.grad, rounded(grad, G) @ rounded(w, W, 0))
    assert_close(model.w.grad, rounded(rows, G, 0).T @ rounded(tokens, A, 0))
    assert (simulation.rounded, simulation.skipped) == ({"w": ("weights", "activations", "gradients")}, {})


@pytest.mark.parametrize("format", [None, G])
def test_a_bias_gets_the_exact_gradient_and_without_a_format_all_pass_straight_through(format):
    layer, x, grad = nn.Linear(20, 10), torch.randn(7, 20, requires_grad=True), torch.randn(7, 10)
    with simulate(layer, W, A, gradients=format):
        layer(x).mul_(1).backward(grad)
    assert_close(layer.bias.grad, grad.sum(0))
    assert torch.allclose(x.grad, grad @ rounded(layer.weight, W)) == (format is None)
    assert torch.allclose(layer.weight.grad, grad.T @ rounded(x, A)) == (format is None)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d])
def test_convolutions_round_along_the_channels_of_a_group(kind, groups):
    layer = kind(12, 20, 2, stride=2, padding=1, groups=groups, bias=False)
    x, w = torch.randn(2, 12, *[4] * len(layer.kernel_size), requires_grad=True), layer.weight

    def by_group(t, format, dim):
        return torch.cat([rounded(part, format, dim) for part in t.chunk(groups, dim)], dim)

    def by_position(t, format):
        return rounded(t.movedim(1, 0).flatten(1), format).view(t.movedim(1, 0).shape).movedim(0, 1)

    def dense(x, w):
        return torch.func.functional_call(layer, {"weight": w}, x)

    with simulate(layer, W, A, gradients=G):
        out = layer(x)
    out.backward(grad := torch.randn_like(out))
    by_input, by_output = (rounded(w, W, 1), by_group(w, W, 0))[:: -1 if layer.transposed else 1]
    assert_close(out, dense(by_group(x, A, 1), by_input))
    assert_close(x.grad, torch.autograd.grad(dense(x, by_output), x, by_group(grad, G, 1))[0])
    assert_close(w.grad, torch.autograd.grad(dense(by_position(x, A), w), w, by_position(grad, G))[0])


def test_a_tile_covers_a_weight_s_outputs_and_inputs():
    layer, tile, x = nn.Conv2d(8, 6, 3, bias=False), CustomFormat("int3", (3, 4)), torch.randn(1, 8, 5, 5)
    expected = F.conv2d(x, rounded(layer.weight.permute(2, 3, 0, 1), tile).permute(2, 3, 0, 1))
    with simulate(layer, tile):
        assert_close(layer(x), expected)


def eager_attention(_, q, k, v):
    scores = (q @ k.mT / 4).masked_fill(torch.ones(9, 9).triu(1).bool(), -torch.inf)
    return torch.einsum("bhqk,bhkd->bhqd", scores.softmax(-1), v)


def test_attention_rounds_its_four_operands_whether_eager_or_fused():
    (q, k, v), results = torch.randn(3, 2, 2, 9, 16, requires_grad=True), []
    scores = (rounded(q, Q) @ rounded(k, Q).mT / 4).masked_fill(torch.ones(9, 9).triu(1).bool(), -torch.inf)
    for fn in eager_attention, lambda _, q, k, v: F.scaled_dot_product_attention(q, k, value=v, is_causal=True):
        with simulate(model := Calls(fn), attention=Q, gradients=G) as simulation:
            out = model(q, k, v)
        assert_close(out, rounded(scores.softmax(-1), Q) @ rounded(v, Q, -2))
        assert simulation.rounded == {"Calls": ("attention", "gradients")}
        results.append(torch.autograd.grad(out, (q, k, v), q))
    assert_close(*results)
    assert_close(results[0][2], rounded(scores.softmax(-1), Q, -2).mT @ rounded(q, G, -2))


@pytest.mark.parametrize(
    "options",
    [
        dict(is_causal=True, scale=0.1),
        dict(attn_mask=torch.arange(35).view(5, 7) % 11 > 6),  # The first query sees no key.
        dict(attn_mask=torch.linspace(-3, 3, 35).view(5, 7)),
        dict(dropout_p=0.3),
    ],
)
def test_attention_s_options_mean_what_they_do_in_torch(options):
    q, (k, v) = torch.randn(2, 4, 5, 8, requires_grad=True), torch.randn(2, 2, 2, 7, 8)
    model = Calls(lambda _: F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options))
    results = []
    for context in simulate(model, attention=EXACT), sdpa_kernel(SDPBackend.MATH):
        torch.manual_seed(1)
        with context:
            results.append((out := model(), torch.autograd.grad(out.square().sum(), q)))
    assert_close(*results)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention(need_weights):
    model, x = nn.MultiheadAttention(16, 2, batch_first=True).eval(), torch.randn(2, 5, 16)
    with torch.no_grad(), simulate(model, W, A, Q) as simulation:
        model(x, memory := x.flip(1), memory, need_weights=need_weights)
    expected = {"in_proj_weight", "out_proj.weight", "MultiheadAttention"}
    assert (
        set(simulation.rounded if hasattr(torch.overrides, "redispatch_function") else simulation.skipped) == expected
    )


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5", "mixtral", "gpt_oss", "qwen2_moe"])
def test_a_transformers_model_runs_as_it_does_when_packed(hf, kind):
    model, config = tiny(kind, torch.float32), MXConfig(elem_dtype="mxfp8", activation_dtype="mxfp8")
    with simulate(model, config, config) as simulation:
        simulated = logits(model)
    dense, summary = logits(model), quantize_(model, config)
    assert set(simulation.rounded) == set(summary.quantized)
    assert relative_error(simulated, logits(model)) < 0.1 * relative_error(dense, logits(model))


def test_transformers_attention_and_experts_are_rounded_alike_in_each_implementation(hf):
    results = []
    for attention, experts in ("eager", "eager"), ("sdpa", "grouped_mm"), ("sdpa", "batched_mm"):
        model = tiny("mixtral", torch.float32, attn_implementation=attention, experts_implementation=experts)
        with simulate(model, W, A, Q) as simulation:
            results.append(logits(model))
        assert [name for name, operands in simulation.rounded.items() if "attention" in operands] == [
            "model.layers.0.self_attn"
        ]
        assert simulation.rounded["model.layers.0.mlp.experts.down_proj"] == ("weights", "activations")
        assert not any("no product" in reason for reason in simulation.skipped.values())
    assert all(relative_error(result, results[0]) < 1e-3 < relative_error(result, logits(model)) for result in results)


def test_each_expert_s_gradient_has_blocks_of_its_own_tokens():
    stack, x, ends = torch.randn(3, 16, 8), torch.randn(20, 16), torch.tensor([7, 7, 20], dtype=torch.int32)
    grouped = Calls(lambda m: torch._grouped_mm(x, m.w, ends), w=stack)
    looped = Calls(lambda m: torch.cat([x[:7] @ m.w[0], x[7:] @ m.w[2]]), w=stack)
    for model in grouped, looped:
        with simulate(model, **ALL):
            model().backward(x[:, :8].contiguous())
    assert_close(grouped.w.grad, looped.w.grad)


def test_the_filter_picks_layers_embeddings_and_the_attention_around_them(hf):
    model = tiny("llama", torch.float32)
    with simulate(
        model, W, attention=Q, filter_fn=lambda _, fqn: fqn.endswith(("1.self_attn.q_proj", "tokens"))
    ) as seen:
        logits(model)
    picked = ["model.embed_tokens.weight", "model.layers.1.self_attn.q_proj.weight", "model.layers.1.self_attn"]
    assert list(seen.rounded) == picked
    assert seen.skipped["lm_head.weight"] == seen.skipped["model.layers.0.self_attn"] == "not picked by filter_fn"
    table = nn.Embedding(30, 20)
    with simulate(table, W, filter_fn=lambda *_: True):
        assert torch.equal(table(IDS), rounded(table.weight, W)[IDS])


def test_it_lists_what_it_could_not_round():
    class FusedAttention(nn.Identity):
        pass

    def forward(m, x):
        x = m.attention(m.packed(m.normed(m.cell(x))))
        return m.wide(x.double()), x @ m.table

    parts = dict(cell=nn.GRUCell(32, 32), normed=nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)))
    model = Calls(
        forward, packed=nn.Linear(32, 32), wide=nn.Linear(32, 4).double(), attention=FusedAttention(), **parts
    )
    model.register_buffer("table", torch.randn(32, 4))
    quantize_(model.packed, "mxfp4")
    with simulate(model, **ALL) as simulation:
        model(torch.randn(2, 32))[1].sum().backward()
    assert str(simulation).splitlines() == [
        "Rounded normed.weight: weights, activations, gradients",
        "Rounded packed.weight: activations, gradients",
        "Skipped cell.weight_ih, cell.weight_hh, attention: no product was seen; it has none, did not run, or runs in "
        "a kernel that simulate cannot look into",
        "Skipped packed.weight: the weight is packed, and keeps its own format",
        "Skipped wide.weight: an operand is torch.float64",
        "Skipped table: a buffer, not a weight",
    ]


@pytest.mark.filterwarnings("ignore:flex_attention called")
@pytest.mark.parametrize(
    "name, fn",
    [
        ("einsum", lambda _, x: torch.einsum("bhqd,bhkd,bhke->bhqe", x, x, x)),
        ("flex_attention", lambda _, x: flex_attention(x, x, x)),
    ],
)
def test_it_lists_attention_that_it_cannot_take_apart(name, fn):
    with simulate(model := Calls(fn), attention=Q) as simulation:
        model(torch.randn(1, 2, 16, 16))
    assert str(simulation) == f"Rounded nothing\nSkipped Calls: simulate cannot take apart its call of {name}"


def test_torch_func_transforms():
    model, x = Calls(lambda m, x: x @ m.w.T, w=torch.randn(4, 16)), torch.randn(3, 16)
    with simulate(model, W, A):
        out, jacobian = torch.vmap(model)(x), torch.func.jacrev(model)(x[0])
    assert_close((out, jacobian), (rounded(x, A) @ rounded(model.w, W).T, rounded(model.w, W)))


def test_it_leaves_no_trace_and_other_models_alone():
    model, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(2, 5, 16)
    other, before, stored, expected = copy.deepcopy(model), snapshot(model), pickle.dumps(model), model(x)
    with pytest.raises(RuntimeError, match=r"shape|size"), simulate(model, **ALL):
        assert not torch.allclose(model(x), expected, atol=1e-3)
        assert_close((other(x), copy.deepcopy(model)(x)), (expected, expected))
        model.linear1(x[..., :3])
    assert torch.equal(model(x), expected) and snapshot(model) == before and len(pickle.dumps(model)) == len(stored)
    assert not torch.overrides.has_torch_function((x,))
    assert not nn.modules.module._global_forward_hooks and not nn.modules.module._global_forward_pre_hooks


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing_and_needs_backward_inside_the_block(hf, reentrant):
    model, results = tiny("llama", torch.float32).train(), []
    formats = ALL | dict(activations=CustomFormat("e2m3", rounding="stochastic"))
    for _ in range(2):
        torch.manual_seed(1)
        with simulate(model, **formats):
            model(IDS, labels=IDS, use_cache=False).loss.backward()
            late = model(IDS, labels=IDS, use_cache=False).loss
        results.append(gradients(model))
        model.zero_grad()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(*results)
    with pytest.raises(RuntimeError, match=r"call backward\(\) inside"):
        late.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_interrupt_while_a_checkpoint_is_repeated_leaves_no_trace(reentrant):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, x = nn.Linear(8, 8), torch.randn(2, 8, requires_grad=True)
    expected = model(x)
    with torch.device("meta"):  # This is a mode too, which must stay on.
        with pytest.raises(KeyboardInterrupt), simulate(model, weights=W):
            loss = checkpoint(model, x, use_reentrant=reentrant).sum()
            with model.register_forward_pre_hook(interrupt):
                loss.backward()
        assert torch.empty(1).is_meta
    assert torch.equal(model(x), expected)


def test_a_checkpointed_function_with_its_own_product_is_refused():
    model = Calls(lambda m, x: checkpoint(lambda x: x @ m.w, x, use_reentrant=False), w=torch.randn(8, 8))
    with simulate(model, W), pytest.raises(RuntimeError, match="pass a module to checkpoint"):
        model(torch.randn(2, 8))


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_threads_compiled_models_autocast_and_changing_weights():
    layer, x, results = nn.Linear(20, 10, bias=False), torch.randn(7, 20), []
    compiled = torch.compile(layer, backend="aot_eager")
    with simulate(compiled, W, gradients=G):
        thread = threading.Thread(target=lambda: results.append(layer(x)))
        thread.start(), thread.join()
        assert_close([*results, compiled(x), layer.forward(x)], [x @ rounded(layer.weight.data, W).T.clone()] * 3)
        with torch.autocast("cpu", torch.bfloat16):
            out = layer(x)
        out.sum().backward()
        torch.optim.SGD(layer.parameters(), 0.1).step()
        after = layer(x)
    assert out.dtype == torch.bfloat16 and relative_error(layer.weight.grad, x.sum(0).expand(10, 20)) < 0.01
    assert_close(after, x @ rounded(layer.weight, W).T)


def test_bad_arguments():
    model = nn.Sequential(nn.Linear(8, 8))
    for arguments, error, message in [
        (dict(model=model, attention="fp5"), ValueError, "attention='fp5' is not supported"),
        (dict(model=model, gradients=MXTrainingConfig()), TypeError, "gradients must be"),
        (dict(model=model, filter_fn="0"), TypeError, "filter_fn must be a function"),
        (dict(model=model.forward), TypeError, "model must be a torch.nn.Module"),
    ]:
        with pytest.raises(error, match=message), simulate(**arguments):
            pass
    with simulate(model, W), pytest.raises(ValueError, match="rounded twice"), simulate(model[0], A):
        pass
