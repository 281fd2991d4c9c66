"""`hf.fuse_` against transformers' own forward."""

import copy
import functools
import gc
import io
import weakref

import pytest
import torch
from fused_models import build, logits
from helpers import relative_error
from torch import nn

from mxquant import Float8Config, MXConfig, MXTensor, dequantize_, quantize_
from mxquant.backends import CpuKernels

_QWEN = dict(use_sliding_window=True, sliding_window=7, max_window_layers=1)
_QWEN_MOE = dict(_QWEN, num_experts=6, num_experts_per_tok=3, moe_intermediate_size=48)
# Changes to the families' usual settings that reach the kernels' edge cases: ragged sizes, windows and clamps.
EDGE_CASES = {
    "Llama": {},
    "Mistral": dict(sliding_window=7, head_dim=40),
    "Mixtral": dict(num_local_experts=6, sliding_window=9),
    "Qwen2": dict(_QWEN, num_key_value_heads=4),
    "Qwen2Moe": dict(_QWEN_MOE, shared_expert_intermediate_size=72),
    "Qwen3": dict(_QWEN, num_key_value_heads=1),
    "Qwen3Moe": dict(_QWEN_MOE, head_dim=12, mlp_only_layers=[0]),
    "Granite": {},
    "GraniteMoe": dict(num_local_experts=17, num_experts_per_tok=8),  # With 16, one token has a tie in its router.
    "GptOss": dict(num_local_experts=6, swiglu_limit=1.0),
}


def assert_agree(model, summary, twin, tolerance=2e-4, **options):
    assert relative_error(logits(model, **options), logits(twin, **options)) < tolerance
    assert not summary.unfused_calls


@pytest.mark.parametrize("family", EDGE_CASES)
def test_edge_cases_on_each_backend(hf, family, backend, device):
    # With 8 of 17 experts chosen, e2m1's 16-bit activations would be enough to tip a near tie in some router.
    twin = build(family, "mxint8" if family == "GraniteMoe" else "mxfp4", intermediate_size=80, **EDGE_CASES[family])
    summary = hf.fuse_(model := copy.deepcopy(twin).to(device))
    if device.type == "cpu" and isinstance(backend, CpuKernels):
        assert summary.layers == 2, summary
        assert_agree(model, summary, twin)
    else:
        assert summary.layers == 0 and ("has no decoder kernels" in summary.reason or "CPU" in summary.reason)
        assert "forward" not in vars(model.model)


def test_experts_with_their_own_tensor_scales(hf):
    twin = build("Mixtral", MXConfig(round_scales_to_power_of_2=False))
    for weight in [weight for weight in twin.parameters() if weight.dim() == 3]:
        scales = weight.tensor_scale * (0.5 + torch.rand(len(weight), 2, 1)).repeat_interleave(weight.shape[1] // 2, 1)
        weight.data = MXTensor(weight.qdata, weight.scale, tensor_scale=scales)
    summary = hf.fuse_(model := copy.deepcopy(twin))
    dequantize_(twin)
    assert summary.layers == 2
    assert_agree(model, summary, twin)


@pytest.mark.parametrize(
    "rope",
    [
        dict(rope_type="linear", factor=4.0),
        dict(rope_type="dynamic", factor=2.0),
        dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=128),
        dict(
            rope_type="llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=128,
        ),
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_scaled_rope_in_a_long_context(pair, rope):
    models = pair(rope_parameters=dict(rope, rope_theta=1e4), max_position_embeddings=512)
    assert_agree(*models, pieces=(600, 1, 2, 150, 1), padding=(0, 300))


@pytest.mark.parametrize("family", ["Mistral", "GptOss"])
def test_long_windows_on_each_backend(hf, family, backend, device):
    model, twin = (build(family, sliding_window=270) for _ in range(2))
    if (summary := hf.fuse_(model)).layers:
        assert_agree(model, summary, twin, pieces=(300, 1, 2, 70, 1), padding=(40,))
    else:
        assert "has no decoder kernels" in summary.reason


@pytest.mark.parametrize("family", ["Llama", "GraniteMoe", "GptOss"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_no_further_from_float32(pair, family, dtype):
    model, summary, twin = pair(family, dtype=dtype)
    exact = logits(copy.deepcopy(twin).float())

    def error(model):
        return ((logits(model) - exact).norm(dim=1) / exact.norm(dim=1)).median()

    assert logits(model).dtype == dtype and error(model) < error(twin) and not summary.unfused_calls


def test_mixed_formats_and_dense_layers(hf):
    model = build("Qwen2Moe", None, tie_word_embeddings=True)
    for pattern, config in {
        "q_proj": MXConfig(elem_dtype="fp6_e2m3", hadamard=True),
        "k_proj": MXConfig(round_scales_to_power_of_2=False),
        "v_proj": Float8Config(),
        "0.mlp.experts": Float8Config(granularity="tensor"),
        "up_proj": MXConfig(elem_dtype="int8", block_size=64),
    }.items():
        quantize_(model, config, lambda _, fqn, pattern=pattern: fqn.endswith(pattern))
    quantize_(model, MXConfig(elem_dtype="int8"), lambda _, fqn: fqn.endswith(("lm_head", "embed_tokens")))
    twin = copy.deepcopy(model)
    assert_agree(model, hf.fuse_(model), twin, padding=(0,))
    assert hf.fuse_(model).layers == 2


@pytest.mark.parametrize("elem_dtype", ["fp4_e2m1", "fp6_e2m3"])
def test_quantized_activations(pair, elem_dtype):
    model, summary, twin = pair(config=MXConfig(elem_dtype=elem_dtype, activation_dtype="int8"))
    # A last-bit difference can move an activation by a whole step, which changes the rest of that sequence. So the
    # sequences are short, and most tokens agree closely, not all.
    models = model, twin, build(config=MXConfig(elem_dtype=elem_dtype))
    got, wanted, unrounded = (logits(each, pieces=(3, 1, 1), padding=(0, 1) * 8) for each in models)
    assert (got - wanted).norm(dim=1).median() < 0.01 * (unrounded - wanted).norm(dim=1).median()
    assert not summary.unfused_calls


def test_the_thread_count_changes_nothing(pair, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    model, results = pair("GraniteMoe", hidden_size=256, intermediate_size=256)[0], []
    for threads in 1, 2, 5:
        torch.set_num_threads(threads)
        with torch.no_grad():
            first = model.model(torch.arange(300).unsqueeze(0))
            results.append(model.model(torch.tensor([[5]]), cache=first.cache).last_hidden_state)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize("family", ["Llama", "Mistral"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"do_sample": True, "num_return_sequences": 2, "num_beams": 2},
        {"use_cache": False},
        {"max_new_tokens": 80},
    ],
    ids=str,
)
def test_generate(pair, family, options):
    model, summary, twin = pair(family, **EDGE_CASES[family])
    ids = torch.tensor([[0, 0, 5, 9, 11], [3, 1, 4, 1, 5]])
    outputs = []
    for each in model, twin:
        torch.manual_seed(0)
        outputs.append(each.generate(ids, attention_mask=(ids != 0).long(), **{"max_new_tokens": 12, **options}))
    assert torch.equal(*outputs) and not summary.unfused_calls


@torch.no_grad()
def test_a_cache_can_be_shared_cropped_and_passed_between_fused_and_unfused_calls(pair):
    model, summary, twin = pair()
    ids = torch.arange(1, 13).unsqueeze(0)
    wanted = twin(ids).logits[:, -1]
    cache = model(ids[:, :8]).cache
    twin(ids[:, 8:9], cache=cache)
    model(ids[:, 9:10], cache=cache)
    branch = copy.copy(cache)
    branch.layers = [copy.copy(layer) for layer in cache.layers]  # the same tensors
    copied = copy.deepcopy(cache)
    model(ids[:, 10:11], cache=cache)
    model(torch.tensor([[70, 71]]), cache=branch)
    branch.crop(-2)
    for each, start in (cache, 11), (branch, 10), (copied, 10):
        assert relative_error(model(ids[:, start:], cache=each).logits[:, -1], wanted) < 2e-4
    assert not summary.unfused_calls


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Llama", "Mistral", "GptOss"])
def test_assisted_generation(hf, pair, family):
    model, summary, twin = pair(family, **EDGE_CASES[family])
    assistant_summary = hf.fuse_(assistant := build(family, initializer_range=0.11, **EDGE_CASES[family]))
    ids = torch.tensor([[2, 7, 1] * 4])
    wanted = twin.generate(ids, max_new_tokens=14)
    for options in {"prompt_lookup_num_tokens": 3}, {"assistant_model": assistant}:
        assert torch.equal(model.generate(ids, max_new_tokens=14, **options), wanted)
    assert not summary.unfused_calls and not assistant_summary.unfused_calls


@torch.no_grad()
def test_a_sliding_cache_that_records_its_past_can_be_cropped(pair):
    model, summary, twin = pair("Mistral", sliding_window=7)
    ids, results = torch.arange(1, 21).unsqueeze(0), []
    for each in model, twin:
        cache = each(ids[:, :10]).cache
        cache.activate_past_recording()
        each(ids[:, 10:14], cache=cache)
        results.append(each(ids[:, 14:18], cache=cache).logits)
        cache.crop(-6)
        results[-1] = torch.cat([results[-1], each(ids[:, 12:], cache=cache).logits], 1)
    assert relative_error(*results) < 2e-4 and not summary.unfused_calls


@pytest.mark.parametrize("family", ["Llama", "GptOss"])
@torch.no_grad()
def test_right_padding_holes_and_rows_of_padding(pair, family):
    model, summary, twin = pair(family)
    ids, mask = torch.arange(36).view(3, 12), torch.ones(3, 12, dtype=torch.long)
    mask[0, 8:] = mask[1, 3:6] = mask[2] = 0
    got, wanted = (each(ids, attention_mask=mask, token_type_ids=0 * ids).logits for each in (model, twin))
    assert relative_error(got, wanted) < 2e-4 and not summary.unfused_calls


@torch.no_grad()
def test_a_default_device_does_not_unfuse(pair):
    model, summary, twin = pair()
    ids = torch.tensor([[3, 1, 4]])
    with torch.device("meta"):
        got = model(ids).logits
    assert relative_error(got, twin(ids).logits) < 2e-4 and not summary.unfused_calls


@pytest.mark.parametrize(("family", "fused"), [("Llama", False), ("GptOss", True)])
@torch.no_grad()
def test_norms_in_a_wider_dtype_than_the_embeddings(pair, family, fused):
    model, summary, twin = pair(family, dtype=torch.bfloat16)
    model.model.norm.float(), twin.model.norm.float()
    got, wanted = (each.model(torch.tensor([[3, 1, 4]])).last_hidden_state for each in (model, twin))
    assert got.dtype == wanted.dtype and bool(summary.unfused_calls) != fused


def test_an_obstacle_is_looked_for_only_once(hf, pair, monkeypatch):
    model, summary, _ = pair()
    hook = query(model).register_forward_hook(lambda *args: None)
    builds, builder = [], hf.fusing.builder.ModelBuilder
    monkeypatch.setattr(hf.fusing.builder, "ModelBuilder", lambda *args: builds.append(1) or builder(*args))
    model.generate(torch.tensor([[3, 1, 4]]), max_new_tokens=3)
    assert len(builds) == 2 and summary.unfused_calls.total() == 3  # one for `generate`, and one for `forward`
    hook.remove()
    for _ in range(2):
        model.generate(torch.tensor([[3, 1, 4]]), max_new_tokens=3)
    assert len(builds) == 4 and summary.unfused_calls.total() == 3


def double_output(model):
    model.model.layers[1].mlp.down_proj.register_forward_hook(lambda module, args, output: 2 * output)


def own_forward(model):
    model.model.layers[0].mlp.forward = torch.tanh


def other_activation(model):
    model.model.layers[1].mlp.act_fn = nn.GELU()


def tensor_scaled_activations(model):
    dequantize_(model)
    quantize_(model, Float8Config(quantize_activations=True))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (double_output, "layers.1.mlp.down_proj has a hook"),
        (own_forward, "layers.0.mlp has a forward of its own"),
        (other_activation, "layers.1.mlp.act_fn is a torch.nn.modules.activation.GELU"),
        (tensor_scaled_activations, "with activations in fp8_e4m3/32/row"),
        (lambda model: dequantize_(model) or model.double(), "is not a contiguous float tensor"),
    ],
)
def test_changes_that_the_kernels_cannot_follow(hf, pair, change, reason):
    model, summary, twin = pair()
    change(model), change(twin)
    assert torch.equal(logits(model), logits(twin))
    assert reason in repr(summary) and "5 calls ran unfused" in repr(summary)
    assert reason in hf.fuse_(twin).reason


def query(model):
    return model.model.layers[1].self_attn.q_proj


def doubled(scale):
    return (scale.view(torch.uint8) + 1).view(scale.dtype)


CHANGES = [
    lambda m: query(m).weight.copy_(torch.randn(64, 64)),
    lambda m: query(m).weight.qdata.bitwise_xor_(0x88),
    lambda m: setattr(query(m), "weight", nn.Parameter(MXTensor.from_hp(torch.randn(64, 64), "int8"), False)),
    lambda m: setattr(query(m).weight, "data", MXTensor.from_hp(torch.randn(64, 64))),
    lambda m: setattr(
        query(m).weight, "data", MXTensor(query(m).weight.qdata, doubled(query(m).weight.scale), "fp4_e2m1")
    ),
    lambda m: setattr(query(m).weight.qdata, "data", query(m).weight.qdata ^ 0x88),
    lambda m: setattr(query(m), "weight", nn.Parameter(torch.randn(64, 64) / 4)),
    lambda m: torch.utils.swap_tensors(query(m).weight, nn.Parameter(MXTensor.from_hp(torch.randn(64, 64)), False)),
    lambda m: setattr(query(m), "bias", None),
    lambda m: setattr(m.model.norm.weight, "data", torch.randn(64)),
    lambda m: setattr(m.model.layers[0].mlp, "up_proj", nn.Linear(64, 128)),
    lambda m: m.load_state_dict({k: v.clone() if v.dim() > 1 else -v for k, v in m.state_dict().items()}, assign=True),
    lambda m: m.share_memory().model.norm.weight.neg_(),
    lambda m: m.bfloat16().float(),
    lambda m: dequantize_(m) or query(m).weight.neg_(),
]


@pytest.mark.parametrize("change", [*CHANGES, double_output])
def test_changes_in_the_middle_of_generate(pair, change):
    model, _, twin = pair()

    def scores(model):
        def processor(ids, scores):
            if ids.shape[1] == 4:
                torch.manual_seed(0)
                change(model)
            return scores

        options = dict(logits_processor=[processor], output_logits=True, return_dict_in_generate=True)
        return torch.cat(model.generate(torch.tensor([[3, 1, 4]]), max_new_tokens=4, **options).logits)

    assert relative_error(scores(model), scores(twin)) < 2e-4


@pytest.mark.parametrize("change", [*CHANGES, lambda m: setattr(m.model.layers[0].self_attn, "scaling", 0.01)])
def test_changed_weights_are_never_read_stale(pair, change):
    model, summary, twin = pair()
    before = logits(model)
    for each in model, twin:
        torch.manual_seed(0)
        with torch.no_grad():
            change(each)
    assert relative_error(logits(model), before) > 1e-3
    assert_agree(model, summary, twin)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"output_hidden_states": True}, "output_hidden_states is True"),
        ({"output_attentions": True}, "output_attentions is True"),
        ({"is_causal": False}, "is_causal is False"),
        ({"attention_mask": torch.ones(1, 1, 4, 4, dtype=torch.bool)}, "the attention mask"),
        ({"position_ids": torch.tensor([[0, 1, 0, 1]]), "use_cache": False}, "pack several sequences"),
    ],
)
@torch.no_grad()
def test_calls_that_run_unfused(pair, options, reason):
    model, summary, twin = pair(attn_implementation="eager")
    ids = torch.tensor([[4, 8, 15, 16]])
    got, wanted = model(ids, **options), twin(ids, **options)
    assert got.keys() == wanted.keys() and torch.equal(got.logits, wanted.logits) and reason in repr(summary)
    summary.unfused_calls.clear()
    assert_agree(model, summary, twin)


def test_gradients_adapters_autocast_and_static_caches(pair, oracle):
    model, summary, twin = pair()
    ids, results = torch.tensor([[4, 8, 15, 16]]), []
    for each in model, twin:
        each(ids, labels=ids).loss.backward()
        with torch.no_grad(), torch.autocast("cpu"):
            results.append([each.model.norm.weight.grad, each(ids).logits])
        results[-1].append(each.generate(ids, max_new_tokens=2, cache_implementation="static"))
        torch.manual_seed(0)
        peft = oracle("peft")
        results[-1].append(logits(peft.get_peft_model(each, peft.LoraConfig(init_lora_weights=False))))
    assert all(map(torch.equal, *results))
    for reason in "gradients are enabled", "autocast is on", "StaticCache", "q_proj has an adapter":
        assert reason in repr(summary)


def test_a_fused_model_compiles(pair):
    model, _, twin = pair()
    with torch.no_grad():
        ids = torch.tensor([[4, 8, 15, 16]])
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        assert torch.allclose(compiled(ids, use_cache=False).logits, twin(ids).logits, atol=1e-5)


def test_copies_are_fused_and_independent_and_saved_folders_are_ordinary(hf, pair, tmp_path):
    model, _, twin = pair()
    torch.save(model, file := io.BytesIO())
    hf.save(model, tmp_path, "mxquant")
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    fused = logits(model)
    model.model.norm.weight.data.zero_()
    for each in copies:
        assert torch.equal(logits(each), fused) and not each.model.forward.unfused_calls
    assert torch.equal(logits(hf.load(tmp_path)), logits(twin))


def test_shallow_copies_and_replicas_do_not_call_the_original(pair):
    model, _, twin = pair()
    shallow, replica = copy.copy(model), model.model._replicate_for_data_parallel()
    shallow.generation_config = type(model.generation_config)(max_new_tokens=2)
    replica.norm = twin.model.norm = nn.Identity()
    del model
    ids = torch.tensor([[3, 1, 4]])
    assert shallow.generate(ids).shape == (1, 5) and not shallow.model.forward.unfused_calls
    assert torch.equal(replica(ids).last_hidden_state, twin.model(ids).last_hidden_state)


def test_nothing_is_kept_alive(pair, request):
    model = pair()[0]
    gc.collect(), gc.disable(), request.addfinalizer(gc.enable)
    with torch.no_grad():
        cache = model(torch.tensor([[1, 2]])).cache
    buffer, payload = weakref.ref(cache.layers[1].keys.untyped_storage()), weakref.ref(query(model).weight.qdata)
    for _ in range(2):
        model.generate(torch.tensor([[1, 2]]), max_new_tokens=2)
    cache.reset(), dequantize_(model)
    assert buffer() is None and payload() is None
    weight = weakref.ref(query(model).weight)
    del model
    assert weight() is None


def test_a_model_that_no_variable_holds_runs_fused_and_is_then_freed(pair, request):
    model, _, twin = pair()
    ids, options = torch.tensor([[3, 1, 4]]), {"max_new_tokens": 6}
    wanted = twin.generate(ids, **options)
    torch.save(model, file := io.BytesIO())
    gc.collect(), gc.disable(), request.addfinalizer(gc.enable)
    # These calls are not inside the asserts, where pytest would hold each model.
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False).generate(ids, **options)
    with torch.no_grad():
        hidden = copy.deepcopy(model.model).forward(ids).last_hidden_state
        assert torch.equal(loaded, wanted) and torch.equal(hidden, model.model(ids).last_hidden_state)

    model.generate(ids, **options)  # so that it has a program for the model that is about to be freed
    generate, weight = model.generate, weakref.ref(query(model).weight)
    del model
    assert torch.equal(generate(ids, **options), wanted) and not generate.fallbacks
    del generate
    assert weight() is None


def test_the_self_check_catches_a_model_that_computes_something_else(hf, monkeypatch):
    model = build()
    monkeypatch.setattr(torch, "rsqrt", torch.reciprocal)
    state = torch.get_rng_state()
    assert repr(hf.fuse_(model.train())).startswith("Not fused: the kernels differ from the model's own forward by")
    assert model.training and torch.equal(torch.get_rng_state(), state) and "forward" not in vars(model.model)


def test_other_models_are_left_alone(hf):
    assert repr(hf.fuse_(nn.Linear(4, 4))).startswith(
        "Not fused: Linear is not of a family that the kernels know: Llama"
    )
    assert "on the CPU" in hf.fuse_(build().to("meta")).reason
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, not str"):
        hf.fuse_("gpt2")
