"""Each family's program against transformers' own forward, with the published features switched on."""

import copy

import pytest
import torch
from family_models import FAMILIES, IMAGE, WRAPPERS, dense_model, image_prompt
from fused_models import logits, prompts
from helpers import relative_error

from mxquant import MXConfig, quantize_
from mxquant.backends import CpuKernels

GREEDY = dict(do_sample=False, max_new_tokens=20, eos_token_id=None, pad_token_id=0, suppress_tokens=[IMAGE, 638])


def test_every_fused_family_has_a_model(hf):
    assert {row.prefix for row in hf.families.FAMILIES.values() if row.prefix and row.program} == set(FAMILIES)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_greedy_tokens(pair, family):
    model, summary, twin = pair(family)
    assert relative_error(logits(model), logits(twin)) < 5e-4
    ids, mask = prompts()
    assert model.generate(ids, attention_mask=mask, **GREEDY).equal(twin.generate(ids, attention_mask=mask, **GREEDY))
    assert not summary.unfused_calls
    assert not summary.fallbacks


@pytest.mark.parametrize("family", ["Olmo3", "Gemma3", "Gemma4Unified", "Qwen3_5"])
def test_bfloat16(pair, family):
    model, summary, twin = pair(family, dtype=torch.bfloat16)
    assert relative_error(logits(model), logits(twin)) < 0.05
    assert not summary.unfused_calls


def test_text_that_crosses_the_switch_to_long_rope(pair):
    model, summary, twin = pair("Phi3")
    ids, _ = prompts(9, [0])
    assert model.generate(ids, **GREEDY).equal(twin.generate(ids, **GREEDY))
    assert not summary.unfused_calls and not summary.fallbacks


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in WRAPPERS),
        ("Gemma4", {"use_bidirectional_attention": "vision"}),
        ("Gemma3", {"attn_implementation": "eager"}),
    ],
)
def test_a_prompt_with_an_image(pair, family, changes):
    implementation = changes.pop("attn_implementation", "sdpa")
    model, summary, twin = pair(family, multimodal=True, **changes)
    for each in model, twin:
        each.set_attn_implementation(implementation)
    with torch.no_grad():
        assert relative_error(model(**image_prompt(family)).logits, twin(**image_prompt(family)).logits) < 5e-4
    assert model.generate(**image_prompt(family), **GREEDY).equal(twin.generate(**image_prompt(family), **GREEDY))
    assert relative_error(logits(model), logits(twin)) < 5e-4
    assert not summary.unfused_calls
    assert not summary.fallbacks


@torch.no_grad()
def test_a_mask_of_another_pattern_runs_unfused(pair):
    (model, summary, twin), (ids, _) = pair("Gemma3"), prompts(6, [0])
    mask = torch.ones(1, 1, 6, 6, dtype=torch.bool).tril()
    mask[..., 4, 2] = False
    masks = {"full_attention": mask, "sliding_attention": mask}
    assert model(ids, attention_mask=masks).logits.equal(twin(ids, attention_mask=masks).logits)
    assert list(summary.unfused_calls) == ["the mask for sliding_attention is not causal with padding and images"]


@pytest.mark.parametrize(
    "sizes",
    [
        dict(linear_key_head_dim=20, linear_value_head_dim=70, linear_conv_kernel_dim=3),
        dict(linear_key_head_dim=128, linear_value_head_dim=128, linear_num_value_heads=2),
    ],
    ids=["ragged", "published"],
)
def test_recurrent_kernels(hf, backend, sizes):
    if not isinstance(backend, CpuKernels):
        pytest.skip("this backend has no decoder kernels")
    twin = dense_model("Qwen3_5", **sizes)
    summary = hf.fuse_(model := copy.deepcopy(twin))
    assert summary.layers == 2, summary
    assert relative_error(logits(model, (70, 1, 2, 1)), logits(twin, (70, 1, 2, 1))) < 2e-4
    assert not summary.unfused_calls


@pytest.mark.parametrize("family", ["Qwen3_5", "Gemma4"])
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 4}], ids=["beams", "lookup"])
def test_state_can_be_reordered_and_restored(pair, family, options):
    model, summary, twin = pair(family)
    ids = twin.generate(prompts(5, [0])[0], **GREEDY)
    ids = torch.cat([ids[:, :-3], ids[:, 2:9], ids[:, :6]], 1)  # so that some drafts are right, and some wrong
    wanted = twin.generate(ids, **GREEDY, num_beams=options.get("num_beams", 1))
    assert model.generate(ids, **GREEDY, **options).equal(wanted)
    assert not summary.unfused_calls


@torch.no_grad()
def test_fused_and_unfused_calls_share_a_recurrent_cache(pair):
    (model, _, twin), (ids, _) = pair("Qwen3_5"), prompts(12, [0])
    cache = None
    for each, piece in zip((model, twin, model, twin), ids.split([2, 4, 5, 1], 1), strict=True):
        output = each(piece, cache=cache)
        cache = output.cache
    assert relative_error(output.logits, twin(ids).logits[:, -1:]) < 5e-4


@pytest.mark.parametrize("kind", ["conv_states", "recurrent_states"])
def test_a_processor_may_replace_a_state_in_the_users_cache(pair, oracle, kind):
    results = []
    for model in pair("Qwen3_5")[::2]:
        cache = oracle("transformers").DynamicCache(config=model.config)

        def negate(ids, scores, cache=cache):
            if ids.shape[1] == 7:
                states = getattr(cache.layers[0], kind)
                states[0] = -states[0]
            return scores

        options = dict(max_new_tokens=5, output_logits=True, return_dict_in_generate=True)
        output = model.generate(prompts(5, [0])[0], cache=cache, logits_processor=[negate], **options)
        results.append(torch.stack(output.logits))
    assert relative_error(*results) < 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_deep_model_that_amplifies_rounding_is_fused(hf, dtype):
    model = dense_model("Qwen3", dtype, num_hidden_layers=24)
    for layer in model.model.layers:
        layer.self_attn.q_norm.weight.data *= 24
    quantize_(model, MXConfig())
    twin, summary = copy.deepcopy(model), hf.fuse_(model)
    assert summary.layers == 24, summary
    assert relative_error(logits(model, [10]), logits(twin, [10])) > (2e-3 if dtype == torch.float32 else 0.15)
    assert not summary.unfused_calls
