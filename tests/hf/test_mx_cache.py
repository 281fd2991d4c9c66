"""`hf.MXCache`, and the 16-bit rows in which a fused float32 model keeps a DynamicCache."""

import copy
import pickle

import pytest
import torch
from helpers import relative_error

from mxquant import MXTensor

FORMATS = ("mxint8", "mxfp8", "nvfp4")
SIZES = dict(vocab_size=96, hidden_size=64, intermediate_size=80, num_hidden_layers=2, num_attention_heads=6)
SETTINGS = dict(num_key_value_heads=2, initializer_range=0.1, eos_token_id=None, bos_token_id=None, pad_token_id=0)
IDS = torch.randint(1, 96, (2, 700), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def build(oracle):
    def make(family="Mistral", dtype=torch.float32, **changes):
        model_class = getattr(oracle("transformers"), f"{family}ForCausalLM")
        changes = ({"head_dim": 64, "sliding_window": None} if family == "Mistral" else {}) | changes
        torch.manual_seed(0)
        return model_class._from_config(model_class.config_class(**SIZES | SETTINGS | changes), dtype=dtype).eval()

    return make


@pytest.fixture
def fused(hf):
    def make(model):
        summary = hf.fuse_(model := copy.deepcopy(model))
        if not summary.layers:
            pytest.skip(summary.reason)
        summaries.append(summary)
        return model

    summaries = []
    yield make
    assert not any(summary.unfused_calls for summary in summaries)


def rounded(x, format):
    if format != "nvfp4":
        return MXTensor.from_hp(x, format).dequantize()
    return torch.stack([MXTensor.from_hp(row, format).dequantize() for row in x.flatten(0, -2)]).view(x.shape)


def feed(model, cache, pieces):
    return torch.cat([model(ids, cache=cache).logits for ids in IDS[:, : sum(pieces)].split(pieces, 1)], 1)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("size", [12, 80])
def test_a_layer_gives_back_the_values_of_the_format(hf, build, format, size, device):
    keys, values = torch.randn(2, 1, 2, 3, size, device=device) * torch.tensor([[1e-3], [1], [50]], device=device)
    cache = hf.MXCache(build().config, format)
    cache.update(keys[:, :, :2], values[:, :, :2], 0)
    got = cache.update(keys[:, :, 2:], values[:, :, 2:], 0)
    assert torch.equal(got[0], rounded(keys, format)) and torch.equal(got[1], rounded(values, format))
    assert torch.equal(cache.layers[0].keys, got[0]) and cache.get_seq_length() == 3


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("size", "window"), [(64, None), (80, 70), (12, None)])
def test_the_kernels_agree_with_an_unfused_model(hf, build, fused, format, size, window, backend):
    twin = build(head_dim=size, sliding_window=window, num_hidden_layers=1)
    model, caches = fused(twin), [hf.MXCache(twin.config, format) for _ in range(2)]
    pieces = [540, 1, 2, 5, 30, 1]
    got, wanted = feed(model, caches[0], pieces), feed(twin, caches[1], pieces)
    # A difference in the last bit can move a code by a whole step, so most values are equal, not all.
    for name in "keys", "values":
        assert torch.isclose(*(getattr(cache.layers[0], name) for cache in caches), rtol=1e-5).float().mean() > 0.999
    exact = twin(IDS[:, : sum(pieces)]).logits
    assert ((got - wanted).norm(dim=2) < 0.2 * (exact - wanted).norm(dim=2))[:, 500:].all()


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("tokens", [5, 40, 300])
def test_mxint8_takes_at_most_1_3_bytes_a_value(hf, build, fused, fuse, tokens):
    model = fused(build()) if fuse else build()
    cache = hf.MXCache(model.config, "mxint8")
    assert cache.nbytes == 0
    model.generate(IDS[:, :tokens], cache=cache, max_new_tokens=9)
    assert 1 < cache.nbytes / sum(2 * layer.keys.numel() for layer in cache.layers) <= 1.3


@pytest.mark.parametrize("fuse", [False, True])
def test_a_window_does_not_hold_the_prompt(hf, build, fused, fuse):
    model = fused(build(sliding_window=33)) if fuse else build(sliding_window=33)
    model(IDS[:, :300], cache=(cache := hf.MXCache(model.config, "mxint8")))
    assert cache.get_seq_length() == 300 and cache.nbytes <= 1.3 * (2 * 2 * 2 * 2 * 32 * 64)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_generate_equals_a_dense_cache_of_rounded_values(hf, oracle, build, fused, fuse, window, options):
    class Rounding(oracle("transformers").DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            return super().update(rounded(keys, "mxfp8"), rounded(values, "mxfp8"), *args, **kwargs)

    twin, ids = build(sliding_window=window), torch.tensor([[3, 1, 4] * 3])
    model, options = fused(twin) if fuse else twin, options | {"max_new_tokens": 10}
    wanted = twin.generate(ids, cache=Rounding(config=twin.config), **options)
    assert torch.equal(model.generate(ids, cache=hf.MXCache(twin.config, "mxfp8"), **options), wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_copies_crops_and_passing_between_fused_and_unfused_calls(hf, build, fused, dtype):
    twin = build(dtype=dtype)
    model, cache = fused(twin), hf.MXCache(twin.config, "nvfp4")
    for each, ids in zip((model, twin, model), IDS[:, :12].split(4, 1), strict=True):
        each(ids, cache=cache)
    others = [copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))]
    wanted = model(IDS[:, 12:13], cache=cache).logits
    cache.crop(-1)
    for each in cache, *others:
        assert torch.equal(model(IDS[:, 12:13], cache=each).logits, wanted) and each.layers[0].keys.dtype == dtype
    cache.reset()
    assert cache.nbytes == 0 and twin(IDS[:1, :3], cache=cache).cache.get_seq_length() == 3


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Lfm2", dict(hidden_size=96, layer_types=["conv", "full_attention"])),
        ("FalconH1", dict(hidden_size=96, mamba_d_ssm=32, mamba_n_heads=4, mamba_d_state=8, mamba_chunk_size=8)),
    ],
)
def test_hybrid_models(hf, build, family, changes):
    model = build(family, **changes)
    cache = hf.MXCache(model.config, "mxint8")
    assert 1e-5 < relative_error(feed(model, cache, [9, 1, 1]), model(IDS[:, :11]).logits) < 0.03
    options = dict(num_beams=2, max_new_tokens=3)
    got = model.generate(IDS[:1, :5], cache=hf.MXCache(model.config, "mxint8"), **options)
    assert torch.equal(got, model.generate(IDS[:1, :5], **options)) and cache.nbytes > 0


def test_a_pickle_holds_only_the_tokens(hf, build, fused):
    model = fused(build())
    model(IDS[:, :200], cache=(cache := hf.MXCache(model.config, "mxint8")))
    assert len(pickle.dumps(cache)) < cache.nbytes


def test_gradients_reach_the_new_keys(hf, build):
    model, gradients = build(), []
    for cache in None, hf.MXCache(model.config, "mxint8"):
        with torch.enable_grad():
            loss = model(IDS[:, :9], labels=IDS[:, :9], cache=cache).loss
            gradients += torch.autograd.grad(loss, model.model.layers[0].self_attn.k_proj.weight)
    assert relative_error(*gradients) < 0.1


def test_bad_arguments(hf, build, oracle):
    model = build()
    with pytest.raises(ValueError, match="format='mxfp4' is not supported; use 'mxint8', 'mxfp8' or 'nvfp4'"):
        hf.MXCache(model.config, "mxfp4")
    with pytest.raises(TypeError, match=r"such as model\.config, not MistralForCausalLM"):
        hf.MXCache(model, "mxint8")
    with pytest.raises(ValueError, match="decoder-only"):
        hf.MXCache(oracle("transformers").T5Config())


@pytest.mark.parametrize(("size", "key_heads"), [(512, 1), (96, 6), (40, 3)])
def test_head_sizes_and_groups(build, fused, size, key_heads, backend, oracle):
    twin = build(head_dim=size, num_key_value_heads=key_heads, num_hidden_layers=1)
    got = feed(fused(twin), oracle("transformers").DynamicCache(), [70, 1, 2, 5])
    assert relative_error(got, twin(IDS[:, :78]).logits) < 2e-4


def test_a_float32_cache_takes_16_bits_until_other_code_uses_it(build, fused, oracle):
    twin = build()
    model = fused(twin)
    cache, dense = (each(IDS[:, :600]).cache for each in (model, twin))
    assert vars(cache.layers[0])["keys"].nbytes < 0.55 * dense.layers[0].keys.nbytes
    assert relative_error(cache.layers[1].values, dense.layers[1].values) < 1e-4
    for each in cache, dense:
        each.layers[0].keys[:, :, :300] = 0
    assert type(cache.layers[0]) is oracle("transformers").DynamicLayer
    assert relative_error(model(IDS[:, :1], cache=cache).logits, twin(IDS[:, :1], cache=dense).logits) < 2e-4
