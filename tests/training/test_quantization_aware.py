"""Quantization-aware training rounds a weight however the model uses it. The packed model is the oracle."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_bits, relative_error
from ranks import run_ranks
from tiny_models import IDS, logits, tiny
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from mxquant import MXConfig, MXTrainingConfig, dequantize_, quantize_

pytestmark = pytest.mark.filterwarnings("ignore:.*has no packed form")

MXFP4, NVFP4 = MXConfig(), MXConfig(round_scales_to_power_of_2=False)


def everything(module, fqn):
    return True


def aware(model, forward=MXFP4, filter_fn=None):
    """int8 gradients, rounded to nearest, are repeatable and close to exact ones."""
    config = MXTrainingConfig(elem_dtype="int8", stochastic_casting=False, hadamard=False, forward=forward)
    quantize_(model, config, filter_fn)
    return model


def gradients(model, run):
    out = run(model)
    direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
    found = torch.autograd.grad(out, list(model.parameters()), direction, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in found])


def assert_trains_what_is_packed(model, run, config=MXFP4, filter_fn=None):
    classes, parameters = [type(module) for module in model.modules()], dict(model.named_parameters())
    aware(model, config, filter_fn)
    with torch.no_grad():
        evaluated = run(model)
    trained, gradient = run(model).detach(), gradients(model, run)
    assert all(model.get_parameter(name) is parameter for name, parameter in parameters.items())
    assert quantize_(model, config, filter_fn).quantized
    assert [type(module) for module in model.modules()] == classes
    with torch.no_grad():
        assert_same_bits(run(model), evaluated)
    assert relative_error(trained, run(model).detach()) < 1e-4
    dequantize_(model)
    tolerance = 0.03 if config.activation_dtype is None else 0.1
    assert relative_error(gradient, gradients(model.requires_grad_(), run)) < tolerance


def _recomputed(model, x):
    return checkpoint(lambda x: F.linear(x, model.gate_proj.weight).square(), x, use_reentrant=False)


USES = {
    "linear": lambda m, x: F.linear(x, m.gate_proj.weight, m.gate_proj.bias),
    "transposed": lambda m, x: m.gate_proj(x) @ m.gate_proj.weight,
    "einsum": lambda m, x: torch.einsum("bi,oi->bo", x, m.up_proj.weight),
    "joined": lambda m, x: x @ torch.cat([m.gate_proj.weight, m.up_proj.weight]).T,
    "rows": lambda m, x: x @ m.up_proj.weight[8:24].t().to(x.dtype),
    "normalized": lambda m, x: F.linear(x, F.normalize(m.up_proj.weight)),
    "added": lambda m, x: x + m.up_proj.weight[: len(x)],
    "convolved": lambda m, x: F.conv1d(x[..., None], m.up_proj.weight[..., None]),
    "detached": lambda m, x: m.gate_proj(x) + x @ m.up_proj.weight.detach().T + x @ m.up_proj.weight.data.T,
    "recomputed": _recomputed,
}


class Parent(nn.Module):
    def __init__(self, use="linear"):
        super().__init__()
        self.gate_proj, self.up_proj, self.use = nn.Linear(64, 40), nn.Linear(64, 40), use
        self.up_proj.weight.data *= 2.7  # so that it sets a shared NVFP4 tensor scale

    def forward(self, x):
        return (USES[self.use] if isinstance(self.use, str) else self.use)(self, x)

    def decode(self, z):
        return z @ self.gate_proj.weight


X = torch.randn(9, 64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("config", [MXFP4, NVFP4], ids=["mxfp4", "nvfp4"])
@pytest.mark.parametrize("use", USES)
def test_a_parent_that_reads_the_weight(use, config):
    assert_trains_what_is_packed(nn.Sequential(Parent(use)), lambda model: model(X), config)


@pytest.mark.parametrize(
    "config", [MXConfig(activation_dtype="int8"), MXConfig(round_scales_to_power_of_2=False, hadamard=True)], ids=str
)
def test_it_rounds_activations_and_rotates_as_the_packed_model_does(config):
    assert_trains_what_is_packed(Parent(), lambda model: model(X), config)


@pytest.mark.parametrize(
    "run", [lambda m: m.forward(X), lambda m: m.decode(X[:, :40]), lambda m: m.decode(z=X[:, :40])]
)
def test_methods_that_are_called_directly(run):
    assert_trains_what_is_packed(Parent(), run)


def test_a_layer_with_a_forward_of_its_own():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * F.linear(x, self.weight)

    assert_trains_what_is_packed(Doubled(64, 8), lambda model: model(X))


@pytest.mark.parametrize("filter_fn", [None, lambda module, fqn: fqn.startswith("layers.1")], ids=["all", "second"])
def test_multihead_attention_and_the_fused_encoder(filter_fn):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    assert_trains_what_is_packed(model, lambda model: model(x, src_key_padding_mask=padding), filter_fn=filter_fn)


@pytest.mark.parametrize("recipe", [False, True])
def test_torchao_s_quantize_can_end_the_training_but_not_start_it(oracle, recipe):
    ao, config = oracle("torchao.quantization"), MXTrainingConfig(forward=MXFP4)
    model = nn.Sequential(Parent())
    with pytest.raises(ValueError, match=r"needs mxquant\.quantize_"):
        ao.quantize_(model, *((ao.FqnToConfig({"0.up_proj": config}), None) if recipe else (config,)))
    assert type(model[0].up_proj) is nn.Linear
    with torch.no_grad():
        expected = aware(model)(X)
        ao.quantize_(model, MXFP4)
        assert_same_bits(model(X), expected)
    assert type(model[0].up_proj) is nn.Linear


def test_an_exported_program_rounds_too():
    model = aware(Parent("transposed"))
    with torch.no_grad():
        assert relative_error(torch.export.export(model, (X,)).module()(X), model(X)) < 1e-4


def test_an_embedding_that_is_tied_to_the_head(oracle):
    oracle("transformers")
    model = tiny(dtype=torch.float32, num_hidden_layers=1)
    assert_trains_what_is_packed(model, lambda model: model(IDS).logits, filter_fn=everything)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("config", [MXFP4, NVFP4], ids=["mxfp4", "nvfp4"])
def test_wavlm(oracle, config):
    transformers, audio = oracle("transformers"), torch.randn(2, 400)
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    sizes |= dict(conv_dim=[32], conv_stride=[20], conv_kernel=[20], num_conv_pos_embeddings=4, initializer_range=0.2)
    model = transformers.WavLMModel(transformers.WavLMConfig(**sizes)).eval()
    assert_trains_what_is_packed(model, lambda model: model(audio).last_hidden_state, config)


def test_dbrx(oracle):
    transformers = oracle("transformers")
    config = transformers.DbrxConfig(
        **dict(vocab_size=50, d_model=64, n_heads=2, n_layers=1, initializer_range=0.1),
        ffn_config={"ffn_hidden_size": 96, "moe_num_experts": 4, "moe_top_k": 2, "hidden_size": 64},
        attn_config={"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
    )
    model = transformers.DbrxForCausalLM(config).eval()
    assert_trains_what_is_packed(model, lambda model: model(IDS, use_cache=False).logits)


def test_a_loop_over_a_weight_keeps_one_rounded_copy():
    model, saved = aware(Parent(lambda m, x: sum(x @ m.up_proj.weight[i] for i in range(8)))), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(X.clone().requires_grad_())
    assert len({t.untyped_storage().data_ptr() for t in saved if t.dim() == 1}) == 1


WRITES = {
    "in place": lambda w: w.mul_(0.3),
    "data": lambda w: w.data.clamp_(-0.1, 0.1),
    "item": lambda w: w.__setitem__(0, 0),
    "init": lambda w: nn.init.constant_(w, 0.3),
    "copy": lambda w: w.detach().copy_(torch.linspace(-1, 1, 64)),
    "a constraint that holds": lambda w: setattr(w, "data", torch.renorm(w.data, 2, 0, 100)),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_during_the_forward_pass_reaches_the_parameter(write):
    def use(model, x):
        before = x @ model.up_proj.weight.T
        with torch.no_grad():
            WRITES[write](model.up_proj.weight)
        return x @ model.up_proj.weight.T + 0 * before

    model = aware(copy.deepcopy(dense := Parent(use)))
    out, _ = model(X), dense(X)
    assert_same_bits(model.up_proj.weight.detach(), dense.up_proj.weight.detach())
    quantize_(dense, MXFP4)
    assert relative_error(out.detach(), X @ dense.up_proj.weight.T) < 1e-4


def _set_data(weight):
    weight.data = weight.data - 1e-3 * weight.grad


def _copy(weight):
    with torch.no_grad():
        weight.copy_(weight - 1e-3 * weight.grad)


STEPS = {"data": _set_data, "copy_": _copy, "optimizer": lambda weight: torch.optim.SGD([weight], 1e-3).step()}


@pytest.mark.parametrize("step", STEPS)
def test_a_training_step_in_a_method_of_the_model(step):
    class Learner(Parent):
        def training_step(self, x):
            weight = self.gate_proj.weight
            (weight.grad,) = torch.autograd.grad(self(x).sum(), weight)
            STEPS[step](weight)

    model = aware(copy.deepcopy(dense := Learner()))
    for _ in range(3):
        model.training_step(X), dense.training_step(X)
    torch.testing.assert_close(model.gate_proj.weight, dense.gate_proj.weight)


def test_a_hook_can_print_the_weight_and_hand_it_to_numpy():
    model, seen = aware(Parent(lambda m, x: m.up_proj(x))), []
    model.up_proj.register_forward_hook(lambda layer, *_: seen.append(layer.weight.detach().cpu().numpy()))
    model.up_proj.register_forward_hook(lambda layer, *_: seen.append(repr(layer.weight)))
    with torch.no_grad():
        model(X)
    quantize_(model, MXFP4)
    assert_same_bits(torch.from_numpy(seen[0]), model.up_proj.weight.dequantize())
    assert seen[1] == repr(torch.from_numpy(seen[0]))


@pytest.mark.parametrize("grad", [False, True])
def test_a_write_that_would_be_lost_raises(grad):
    model = aware(Parent(lambda m, x: m.up_proj.weight.data[0].zero_()))
    with torch.set_grad_enabled(grad), pytest.raises(RuntimeError, match=r"weight\[index\] = value"):
        model(X)


def test_other_threads_and_an_interrupted_call_see_the_parameter():
    def use(model, x):
        (thread := threading.Thread(target=lambda: seen.append(model.up_proj.weight))).start()
        thread.join()
        raise KeyboardInterrupt

    seen, parameter = [], (model := aware(Parent(use))).up_proj.weight
    with pytest.raises(KeyboardInterrupt):
        model(X)
    assert seen[0] is parameter is model.up_proj.weight and type(parameter) is nn.Parameter


def test_copies_pickles_and_replicas_round_their_own_weights():
    model = aware(nn.Sequential(Parent("joined")), NVFP4)
    expected = model(X).detach()
    replica = model[0]._replicate_for_data_parallel()  # as DataParallel does on each GPU
    for name, layer in model[0].named_children():
        setattr(replica, name, part := layer._replicate_for_data_parallel())
        part.weight = layer.weight * 1
    assert_same_bits(replica(X).detach(), expected)
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    nn.init.zeros_(model[0].up_proj.weight)
    for twin in twins:
        assert_same_bits(twin(X).detach(), expected)
        quantize_(twin, NVFP4)
        assert type(twin) is nn.Sequential and type(twin[0]) is Parent


def test_a_dropped_model_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        (model := aware(Parent("transposed"), NVFP4))(X).sum().backward()
        weight = weakref.ref(model.up_proj.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [True, False])
def test_compiled_reads_and_writes(fullgraph):
    def use(model, x):
        with torch.no_grad():
            model.gate_proj.weight.clamp_(-0.1, 0.1)
        weight = model.up_proj.weight
        if not fullgraph:
            x = torch.compiler.disable(USES["transposed"])(model, x)
        return USES["detached"](model, x) * F.linear(x, weight).to(model.up_proj.weight.dtype)

    torch.compiler.reset()
    twin = copy.deepcopy(model := aware(Parent(use), NVFP4))
    compiled = torch.compile(twin, backend="aot_eager", fullgraph=fullgraph)
    assert relative_error(gradients(compiled, lambda m: m(X)), gradients(model, lambda m: m(X))) < 1e-5
    assert twin.gate_proj.weight.max() == 0.1
    with torch.no_grad():
        assert relative_error(compiled(X), model(X)) < 1e-5


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("config", [MXFP4, NVFP4], ids=["mxfp4", "nvfp4"])
def test_optimizer_steps_inside_the_backward_pass(oracle, config, checkpointing):
    oracle("transformers")
    usual = aware(tiny(dtype=torch.float32), config).train()
    if checkpointing:
        usual.activation_checkpointing_enable()
    fused = copy.deepcopy(usual)
    optimizers = {parameter: torch.optim.SGD([parameter], 0.1) for parameter in fused.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(lambda p: (optimizers[p].step(), optimizers[p].zero_grad())[0])
    optimizer = torch.optim.SGD(usual.parameters(), 0.1)
    for _ in range(2):
        for model in usual, fused:
            model(IDS, labels=IDS, use_cache=False).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    assert all(map(torch.equal, fused.parameters(), usual.parameters()))


@pytest.mark.parametrize("order", ["hooks first", "hooks second", "hooks removed"])
def test_accelerate_s_hooks(oracle, order):
    accelerate, _ = oracle("accelerate"), oracle("transformers")
    quantize_(packed := tiny("mixtral", torch.float32), MXFP4)
    model = tiny("mixtral", torch.float32)
    steps = [lambda: accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True), lambda: aware(model)]
    for step in steps if order == "hooks first" else reversed(steps):
        step()
    if order == "hooks removed":
        accelerate.hooks.remove_hook_from_submodules(model)
    assert_same_bits(logits(model), logits(packed))
    quantize_(model, MXFP4)
    assert_same_bits(logits(model), logits(packed))
    assert_same_bits(logits(copy.deepcopy(model)), logits(packed))


def test_mx_gradients_under_accelerate_s_hooks(oracle):
    oracle("accelerate").dispatch_model(model := nn.Sequential(nn.Linear(64, 8)), {"": "cpu"}, force_hooks=True)
    exact = gradients(model, lambda m: m(X))
    assert quantize_(model, MXTrainingConfig()).quantized == ("0.weight",)
    assert 0.05 < relative_error(gradients(model, lambda m: m(X)), exact) < 0.4


def test_an_offloaded_model_evaluates_with_rounded_weights(oracle):
    accelerate, _ = oracle("accelerate"), oracle("transformers")
    expected = logits(model := aware(tiny("mixtral", torch.float32)))
    accelerate.cpu_offload(model, "cpu")
    for _ in range(2):
        assert_same_bits(logits(model), expected)


def sharded(model):
    fully_shard(model[0])
    return fully_shard(model)


def check_wrapped_models(rank, size):
    for use in "joined", "transposed", "recomputed":
        torch.manual_seed(0)
        model = aware(nn.Sequential(Parent(use), nn.Tanh()), NVFP4)
        twins = (
            DistributedDataParallel(copy.deepcopy(model), find_unused_parameters=True),
            sharded(copy.deepcopy(model)),
        )
        (expected := model(X)).sum().backward()
        for twin in twins:
            (out := twin(X)).sum().backward()
            assert_same_bits(out.detach(), expected.detach())
            gradient = next(twin.parameters()).grad
            gradient = gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient
            assert relative_error(gradient, model[0].gate_proj.weight.grad) < 1e-6


@pytest.mark.processes
def test_ddp_and_fsdp2():
    run_ranks(check_wrapped_models, 2)


def test_transformers_still_knows_the_model(oracle, tmp_path):
    transformers = oracle("transformers")
    (model := aware(tiny(dtype=torch.float32))).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    quantize_(loaded, MXFP4)
    options = dict(max_new_tokens=3, do_sample=False, output_hidden_states=True, return_dict_in_generate=True)
    ours, expected = (each.generate(IDS, **options) for each in (model, loaded))
    assert torch.equal(ours.sequences, expected.sequences)
    assert_same_bits(torch.stack(ours.hidden_states[-1]), torch.stack(expected.hidden_states[-1]))
