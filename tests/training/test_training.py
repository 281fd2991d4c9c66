import copy
import dataclasses
import io

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_bits, relative_error
from tiny_models import IDS, logits, tiny
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from mxquant import Float8Config, MXConfig, MXTensor, MXTrainingConfig, dequantize_, ops, quantize_
from mxquant.backends import native
from mxquant.formats import ELEMENTS, Format

RECIPE = MXTrainingConfig()
NEAREST = MXTrainingConfig(stochastic_casting=False, hadamard=False)


def switched(model, config=RECIPE):
    quantize_(model := copy.deepcopy(model), config)
    return model


def network():
    return nn.Sequential(nn.Linear(40, 70), nn.Dropout(0.2), nn.Linear(70, 40), nn.Dropout(0.2), nn.ReLU(inplace=True))


def gradients(model, x, grad=None, call=None):
    """Of the input and of each trainable parameter."""
    x = x.detach().requires_grad_()
    model.zero_grad()
    out = (call or model)(x)
    out.backward(out.detach() if grad is None else grad)
    return [x.grad, *(p.grad for p in model.parameters() if p.requires_grad)]


def assert_all_same(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_same_bits(a, b)


@pytest.fixture(params=["Linear", "Conv1D"])
def make_layer(request, oracle):
    if request.param == "Linear":
        return nn.Linear
    return lambda inputs, outputs: oracle("transformers.pytorch_utils").Conv1D(outputs, inputs)


def errors_of_means(config, counts):
    """The error of a mean of so many gradients, for the input's and the weight's."""
    dense, x, grad = nn.Linear(50, 70), torch.randn(45, 50), torch.randn(45, 70)
    layer, exact = switched(dense, config), gradients(dense, x, grad)
    samples = [torch.stack(kind) for kind in zip(*(gradients(layer, x, grad) for _ in range(counts[-1])), strict=True)]
    return [[relative_error(samples[i][:n].mean(0), exact[i]) for n in counts] for i in (0, 1)]


@pytest.mark.parametrize("options", [{}, {"hadamard": False}, {"elem_dtype": "fp6_e3m2"}], ids=str)
def test_the_mean_gradient_converges_as_one_over_root_n(options):
    for first, *later in errors_of_means(MXTrainingConfig(**options), (1, 16, 256, 1024)):
        assert 0.05 < first < 0.3
        assert later == pytest.approx([first / 4, first / 16, first / 32], rel=0.12)


def test_it_does_so_for_tokens_of_very_different_sizes():
    dense, x, grad = nn.Linear(50, 70), torch.randn(45, 50) * torch.randn(45, 1).mul(3).exp(), torch.randn(45, 70)
    layer, exact = switched(dense), gradients(dense, x, grad)[1]
    samples = torch.stack([gradients(layer, x, grad)[1] for _ in range(256)])
    assert relative_error(samples.mean(0), exact) == pytest.approx(relative_error(samples[0], exact) / 16, rel=0.3)


def test_with_nearest_rounding_it_does_not():
    for first, last in errors_of_means(NEAREST, (1, 16)):
        assert last == pytest.approx(first, rel=1e-4) and last > 0.1
    # Random signs make most of the error random too, and a bias of about 2% is left.
    for first, middle, last in errors_of_means(MXTrainingConfig(stochastic_casting=False), (1, 256, 1024)):
        assert last > 3 * first / 32 and last > 0.8 * middle


def test_the_two_operands_get_independent_noise():
    """With shared noise, the diagonal of x.T @ x would be too large by the casts' variance, which is 3%."""
    layer, x = switched(nn.Linear(64, 64, bias=False)), torch.randn(2048, 64)
    assert relative_error(gradients(layer, x, x)[1].trace(), x.square().sum()) < 0.004


def test_the_rotation_spreads_outliers():
    """One token in 32 dominates the weight's gradient. Unrotated, its rounding errors have nothing to average with."""
    dense, x, grad = nn.Linear(64, 64), torch.randn(256, 64), torch.randn(256, 64)
    x[::32] *= 30
    grad[::32] *= 30
    exact = gradients(dense, x, grad)[1]
    plain, rotated = (gradients(switched(dense, MXTrainingConfig(hadamard=h)), x, grad)[1] for h in (False, True))
    assert relative_error(rotated, exact) < relative_error(plain, exact) / 2


@pytest.mark.parametrize("config", [RECIPE, NEAREST], ids=["default", "nearest"])
@pytest.mark.parametrize("of_x, of_grad", [(3000, 0), (3000, 1 / 3000), (0, 3000), (1e-20, 1e20), (10, 0.1)])
def test_one_token_does_not_swamp_the_weight_s_gradient(make_layer, config, of_x, of_grad):
    layer, x, grad = switched(dense := make_layer(64, 48), config), torch.randn(32, 64), torch.randn(32, 48)
    usual = relative_error(gradients(layer, x, grad)[1], gradients(dense, x, grad)[1])
    x[5] *= of_x
    grad[5] *= of_grad
    assert relative_error(gradients(layer, x, grad)[1], gradients(dense, x, grad)[1]) < 1.2 * usual


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("of_weight, of_grad", [(3000, 0), (1 / 3000, 3000)])
def test_one_output_feature_does_not_swamp_the_input_s_gradient(dtype, of_weight, of_grad):
    dense, x, grad = nn.Linear(64, 48).to(dtype), torch.randn(32, 64).to(dtype), torch.randn(32, 48).to(dtype)
    usual = relative_error(gradients(switched(dense), x, grad)[0], gradients(dense, x, grad)[0])
    dense.weight.data[5] *= of_weight
    grad[:, 5] *= of_grad
    assert relative_error(gradients(switched(dense), x, grad)[0], gradients(dense, x, grad)[0]) < 1.2 * usual


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_token_whose_gradient_is_not_finite_leaves_the_others_alone(bad):
    dense, x, grad = nn.Linear(64, 48), torch.randn(32, 64), torch.randn(32, 48)
    dense.weight.data[5] *= 30
    grad[0, 5] = bad
    found, exact = gradients(switched(dense), x, grad)[0], gradients(dense, x, grad)[0]
    assert not found[0].isfinite().any() and relative_error(found[1:], exact[1:]) < 0.4


@pytest.mark.parametrize("elem_dtype", ["fp4_e2m1", "fp8_e4m3"])
def test_nearest_gradients_are_products_of_torchao_casts(oracle, make_layer, elem_dtype):
    mx = oracle("torchao.prototype.mx_formats.mx_tensor")

    def rounded(t):
        dtype, rule = ELEMENTS[elem_dtype].torch_dtype, mx.ScaleCalculationMode.RCEIL
        return mx.MXTensor.to_mx(t.contiguous(), dtype, 32, rule).dequantize(torch.float32).double()

    layer = switched(make_layer(64, 96), dataclasses.replace(NEAREST, elem_dtype=elem_dtype))
    x, grad = torch.randn(128, 64), torch.randn(128, 96)
    flip = (lambda t: t) if isinstance(layer, nn.Linear) else torch.t
    grad_x, grad_weight, _ = gradients(layer, x, grad)
    tolerance = 1e-6 if elem_dtype == "fp4_e2m1" else 1e-4
    assert relative_error(grad_x, rounded(grad) @ rounded(flip(layer.weight.detach()).T).T) < tolerance
    assert relative_error(flip(grad_weight), rounded(grad.T) @ rounded(x.T).T) < tolerance


def test_int8_holds_every_e2m1_block_exactly():
    """The CPU's product relies on it. Each pair of codes is a block, under each finite scale."""
    pairs = torch.zeros(253, 256, 16, dtype=torch.uint8)
    pairs[..., 0] = torch.arange(256)
    scales = torch.arange(253, dtype=torch.uint8).view(-1, 1, 1).expand(-1, 256, 1)
    values = MXTensor(pairs, scales).dequantize()
    assert torch.equal(ops.dequantize(ops.cast(values, Format("int8")), torch.float32), values)


def test_every_backend_gives_gradients_of_the_same_quality(backend, device):
    dense, x, grad = nn.Linear(40, 33).to(device), torch.randn(35, 40).to(device), torch.randn(35, 33).to(device)
    layer, exact = switched(dense), gradients(dense, x, grad)
    samples = [gradients(layer, x, grad) for _ in range(4)]
    for i in 0, 1:
        assert 0.09 < relative_error(sum(sample[i] for sample in samples) / 4, exact[i].cpu()) < 0.14


@pytest.mark.parametrize("elem_dtype", ELEMENTS)
def test_each_element_type_has_its_own_precision(elem_dtype):
    limit = {"fp4_e3m0": 0.5, "fp4_e2m1": 0.28, "fp6_e3m2": 0.13, "fp8_e5m2": 0.13, "int8": 0.02}.get(elem_dtype, 0.07)
    for (error,) in errors_of_means(MXTrainingConfig(elem_dtype=elem_dtype), (1,)):
        assert limit / 2 < error < limit


@pytest.mark.parametrize(("shape", "outputs"), [((33,), 5), ((1, 1), 1), ((2, 3, 7, 100), 37), ((2, 0, 40), 8)])
def test_any_shape(make_layer, shape, outputs):
    dense, x = make_layer(shape[-1], outputs), torch.randn(shape)
    layer, grad = switched(dense, MXTrainingConfig(elem_dtype="int8")), torch.randn(*shape[:-1], outputs)
    expected = torch.zeros_like(grad) if 0 in shape else dense(x)  # Conv1D cannot take an empty input.
    torch.testing.assert_close(layer(x), expected)
    ours = gradients(layer, x, grad)
    if 0 in shape:
        assert ours[0].shape == shape and not ours[1].any() and not ours[2].any()
        return
    exact = gradients(dense, x, grad)
    assert relative_error(ours[0], exact[0]) < 0.04 and relative_error(ours[1], exact[1]) < 0.04
    torch.testing.assert_close(ours[2], exact[2])


def test_strided_inputs_and_gradients():
    layer, x, grad = switched(nn.Linear(40, 24), NEAREST), torch.randn(40, 66).T[::2], torch.randn(24).expand(33, 24)
    assert_all_same(gradients(layer, x, grad)[:2], gradients(layer, x.contiguous(), grad.contiguous())[:2])


def test_transposed_operands_reach_the_kernels_uncopied(make_layer, monkeypatch):
    layer, x, grad = switched(make_layer(40, 24)), torch.randn(33, 40), torch.randn(33, 24)
    read, dense_record = [], native.dense_record
    monkeypatch.setattr(native, "dense_record", lambda t: read.append(t.data_ptr()) or dense_record(t))
    monkeypatch.setattr(torch.Tensor, "contiguous", lambda t: t if t.is_contiguous() else pytest.fail("a copy"))
    gradients(layer, x, grad)
    if not read:
        pytest.skip("the reference is in use")
    assert [read.count(t.data_ptr()) for t in (grad, x, layer.weight)] == [2, 1, 1]


def test_only_needed_gradients_are_computed():
    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            if func is torch.ops.mxquant.linear_gradients.default:
                self.sizes = [t.numel() for t in out]
            return out

    layer, x = switched(nn.Linear(40, 24, bias=False)), torch.randn(3, 40)
    with Calls() as calls:
        layer(x).sum().backward()
        assert calls.sizes == [0, 24 * 40]
        gradients(layer.requires_grad_(False), x)
        assert calls.sizes == [3 * 40, 0]


def test_the_model_keeps_its_parameters_keys_hooks_and_outputs():
    model, x = network().eval(), torch.randn(5, 40)
    model[0].register_forward_hook(lambda module, args, out: 2 * out)
    parameters, keys, expected = list(model.parameters()), list(model.state_dict()), model(x)
    summary = quantize_(model, RECIPE)
    assert repr(summary) == "Switched 2 layers to MX training; the weights stay dense"
    assert summary.quantized == ("0.weight", "2.weight") and summary.bytes_after == summary.bytes_before
    assert all(new is old and new.requires_grad for new, old in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == keys and isinstance(model[0], nn.Linear)
    assert_same_bits(model(x), expected)
    with torch.inference_mode():
        assert_same_bits(model(x), expected)
    quantize_(model, NEAREST)
    assert repr(model[0]) == f"MXTrainingLinear(in_features=40, out_features=70, bias=True, {NEAREST})"


def test_copies_and_pickles_train_on_their_own_weights(make_layer):
    layer, x = switched(make_layer(40, 24), dataclasses.replace(NEAREST, forward=MXConfig())), torch.randn(9, 40)
    torch.save(layer, file := io.BytesIO())
    assert b"mxquant._pickling\n_new_layer" in file.getvalue()
    twins = copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    expected = gradients(layer, x)
    nn.init.zeros_(layer.weight)
    for twin in twins:
        assert_all_same(gradients(twin, x), expected)


def test_noise_is_reproducible_and_differs_by_step_and_layer():
    first, x, grad = switched(nn.Linear(64, 64)), torch.randn(64, 64), torch.randn(64, 64)
    both = nn.ModuleList([first, copy.deepcopy(first)])

    def run(seed):
        torch.manual_seed(seed)
        steps = [gradients(both, x, grad, lambda x: both[0](x) + both[1](x)) for _ in range(2)]
        return torch.stack([step[i] for step in steps for i in (1, 3)])

    samples = run(1)
    assert torch.equal(samples, run(1))
    noise = torch.cat([samples, run(2)]) - grad.T @ x
    assert (torch.corrcoef(noise.flatten(1)) - torch.eye(8)).abs().max() < 0.1


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("forward", [None, MXConfig(stochastic_casting=True, activation_dtype="int8")])
def test_activation_checkpointing_changes_no_bit(reentrant, forward):
    model, x = switched(network(), MXTrainingConfig(forward=forward)), torch.randn(33, 40)

    def checkpointed(x):
        return checkpoint(model[2:], checkpoint(model[:2], x, use_reentrant=reentrant), use_reentrant=reentrant)

    runs = []
    for call in model, checkpointed:
        torch.manual_seed(1)
        runs.append(gradients(model, x, call=call) + gradients(model, x, call=call))
    assert_all_same(*runs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(make_layer, dtype, autocast):
    held = torch.float32 if autocast else dtype
    dense, x, grad = make_layer(40, 70).to(held), torch.randn(33, 40, dtype=held), torch.randn(33, 70, dtype=dtype)
    layer = switched(dense, MXTrainingConfig(elem_dtype="int8"))
    with torch.autocast("cpu", dtype, autocast):
        assert_same_bits(layer(x), dense(x))
        ours, exact = gradients(layer, x, grad), gradients(dense, x, grad)
    assert all(a.dtype == held and relative_error(a, b) < 0.03 for a, b in zip(ours, exact, strict=True))


def test_float16_gradients_may_rotate_past_its_range():
    dense, x, grad = nn.Linear(32, 32, bias=False).half(), torch.randn(32, 32) / 100, torch.randn(32, 32).sign() * 6e4
    nn.init.normal_(dense.weight, std=0.01)
    layer, x, grad = switched(dense, MXTrainingConfig(elem_dtype="int8")), x.half(), grad.half()
    assert relative_error(gradients(layer, x, grad)[0], gradients(dense, x, grad)[0]) < 0.03


@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_a_gradient_that_is_not_finite_stays_so_for_grad_scaler(poison):
    layer, x, grad = switched(nn.Linear(40, 24)), torch.randn(33, 40), torch.randn(33, 24)
    grad[5, 7] = poison
    for result, row in zip(gradients(layer, x, grad), (5, 7), strict=False):
        assert (~result.isfinite()).any(1).nonzero().tolist() == [[row]]
    assert not any(result.any() for result in gradients(layer, x, torch.zeros(33, 24)))


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("forward", [None, MXConfig(activation_dtype="int8")])
def test_compiled_layers_draw_the_same_noise_as_eager_ones(make_layer, compiler, forward):
    torch.compiler.reset()
    model = switched(nn.Sequential(make_layer(40, 70), make_layer(70, 24)), MXTrainingConfig(forward=forward))

    def call(x):
        with torch.autocast("cpu", enabled=forward is None):
            return checkpoint(model, x, use_reentrant=False)

    compiled = torch.compile(call, backend=compiler, fullgraph=True, dynamic=True)
    for tokens in 33, 50:
        x, runs = torch.randn(2, tokens, 40), []
        for function in call, compiled:
            torch.manual_seed(1)
            runs.append(gradients(model, x, call=function) + gradients(model, x, call=function))
        assert all(relative_error(a, b) < 0.01 for a, b in zip(*runs, strict=True))
        assert relative_error(runs[1][0], runs[1][5]) > 0.1


def test_a_compiled_stochastic_forward_differentiates_the_weights_it_drew():
    torch.compiler.reset()
    config = MXTrainingConfig(elem_dtype="int8", forward=MXConfig(stochastic_casting=True))
    layer = torch.compile(switched(nn.Linear(32, 32, bias=False), config), backend="aot_eager", fullgraph=True)
    x = torch.eye(32, requires_grad=True)
    first, second = layer(x), layer(x)
    assert relative_error(first.detach(), second.detach()) > 0.1
    assert relative_error(torch.autograd.grad(first, x, torch.eye(32))[0], first.detach().T) < 0.03


FORWARDS = [
    MXConfig(),
    MXConfig(hadamard=True, block_size=16),
    MXConfig(round_scales_to_power_of_2=False),
    MXConfig(activation_dtype="fp4_e2m1"),
]


@pytest.mark.parametrize("forward", FORWARDS, ids=lambda config: config.weight_format.spec)
def test_a_quantized_forward_is_the_quantized_model_with_a_straight_through_gradient(make_layer, forward):
    dense, x, grad = make_layer(70, 40), torch.randn(33, 70), torch.randn(33, 40)
    layer, packed = switched(dense, MXTrainingConfig(elem_dtype="int8", forward=forward)), switched(dense, forward)
    for autocast in False, True:
        with torch.autocast("cpu", enabled=autocast), torch.no_grad():
            assert_same_bits(layer(x), packed(x))
    assert_same_bits(layer(x), packed(x).detach())
    dequantize_(packed)
    seen = ops.dequantize(ops.cast(x, forward.activation_format), x.dtype) if forward.activation_dtype else x
    for ours, exact in zip(gradients(layer, x, grad), gradients(packed.requires_grad_(), seen, grad), strict=True):
        assert relative_error(ours, exact) < 0.03


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_quantizing_after_such_training_keeps_the_outputs(oracle, kind):
    oracle("transformers")
    model = tiny(kind, torch.float32)
    classes = [type(module) for module in model.modules()]
    trained = quantize_(model, MXTrainingConfig(forward=MXConfig())).quantized
    optimizer, losses = torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(10):
        optimizer.zero_grad()
        (loss := model(IDS, labels=IDS).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 1
    expected = logits(model)
    assert quantize_(model, MXConfig()).quantized == trained
    assert_same_bits(logits(model), expected)
    assert [type(module) for module in model.modules()] == classes


def test_layers_that_cannot_switch_are_reported():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * F.linear(x, self.weight)

    model = nn.ModuleDict(
        dict(plain=nn.Linear(8, 8), own=Doubled(8, 8), table=nn.Embedding(8, 8), lm_head=nn.Linear(8, 8))
    )
    model["packed"] = switched(nn.Linear(8, 8), MXConfig())
    summary = quantize_(model, RECIPE)
    assert summary.quantized == ("plain.weight",)
    assert summary.skipped == {
        "own.weight": "Doubled has a forward of its own",
        "table.weight": "an embedding",
        "lm_head.weight": "the output head",
        "packed.weight": "already quantized",
    }
    model["lm_head"].weight = model["table"].weight
    summary = quantize_(model, RECIPE, lambda module, fqn: fqn in ("table", "lm_head"))
    assert summary.quantized == ("lm_head.weight",) and model["lm_head"].weight is model["table"].weight
    assert summary.skipped["table.weight"] == "training covers Linear and Conv1D, not Embedding"
    with pytest.warns(UserWarning, match="found no layer to train"):
        quantize_(model["own"], RECIPE)


def test_torchao_applies_and_serializes_the_config(oracle):
    ao, configs = oracle("torchao.quantization"), oracle("torchao.core.config")
    config = dataclasses.replace(NEAREST, elem_dtype=torch.float8_e5m2, forward=MXConfig(block_size=64))
    assert configs.config_from_dict(configs.config_to_dict(config)) == config and config.elem_dtype == "fp8_e5m2"
    model, x = network().eval(), torch.randn(5, 40)
    config = dataclasses.replace(config, forward=None)
    ours = switched(model, config)
    ao.quantize_(model, config)
    assert_all_same(gradients(model, x), gradients(ours, x))
    ao.quantize_(model, MXConfig()), quantize_(ours, MXConfig())
    assert type(model[0]) is nn.Linear and torch.equal(model(x), ours(x))


def test_forward_takes_a_formats_name():
    assert MXTrainingConfig(forward="nvfp4").forward == MXConfig(round_scales_to_power_of_2=False)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"elem_dtype": "fp4"}, ValueError, "elem_dtype='fp4' is not supported"),
        ({"elem_dtype": "nvfp4"}, ValueError, "not an MX format; use NVFP4TrainingConfig"),
        ({"forward": "fp4"}, ValueError, "forward='fp4' is not supported"),
        ({"hadamard": 32}, ValueError, "hadamard=32 is not supported"),
        ({"stochastic_casting": "no"}, ValueError, "stochastic_casting='no' is not supported"),
        ({"forward": True}, TypeError, "forward must be None or an MXConfig"),
        ({"forward": Float8Config()}, TypeError, "forward must be None or an MXConfig"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        MXTrainingConfig(**options)


def test_misuse_raises():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8).double())
    with pytest.raises(TypeError, match=r"1\.weight has dtype torch\.float64"):
        quantize_(model, RECIPE)
    assert type(model[0]) is nn.Linear
    layer, x = switched(model[0]), torch.randn(2, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        layer(torch.randn(4, 4))
    (grad,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()


def test_nvfp4_layers_that_will_share_a_tensor_scale_train_under_it():
    nvfp4, x = MXConfig(round_scales_to_power_of_2=False), torch.randn(9, 40)
    dense = nn.ModuleDict(dict(gate_proj=nn.Linear(40, 24), up_proj=nn.Linear(40, 16)))
    model = copy.deepcopy(switched(dense, MXTrainingConfig(elem_dtype="int8", forward=nvfp4)))
    for each in dense, model:
        each.up_proj.weight.data *= 2.7  # as training might
    packed = switched(dense, nvfp4)
    assert not torch.equal(packed.gate_proj(x), switched(dense.gate_proj, nvfp4)(x))
    torch.compiler.reset()
    for layer in model.gate_proj, torch.compile(model.gate_proj, backend="aot_eager", fullgraph=True):
        assert_same_bits(layer(x).detach(), packed.gate_proj(x).detach())
        assert relative_error(gradients(layer, x)[0], gradients(packed.gate_proj, x)[0]) < 0.03
    assert model.up_proj.weight.grad is None


@pytest.mark.parametrize("name", ["nvfp4", "q5_0"])
def test_gradients_refuse_a_format_with_e4m3_scales(name):
    with pytest.raises(ValueError, match="is not an MX format"):
        MXTrainingConfig(elem_dtype=name)
