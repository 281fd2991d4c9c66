"""A budget's recipe is one that the format holds, and what is written fits the budget."""

import pytest
import torch
from gguf_models import byte_level
from quantize import architectures
from safetensors.torch import load_file, save_file
from tiny_models import packed, tiny

from mxquant import choose_formats, quantize_
from mxquant.quantize.summary import bits_per_weight

CT = "compressed-tensors"
pytestmark = pytest.mark.filterwarnings("ignore:only servers", "ignore:vLLM and SGLang cannot load")


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Saves a model as a checkpoint. Random tokens stand in for the text that it would write."""
    monkeypatch.setattr("mxquant.hf.workflow.tokens.sample", lambda *_: [torch.randint(96, (2, 32))])

    def save(model):
        model.save_pretrained(tmp_path / "dense")
        byte_level().save_pretrained(tmp_path / "dense")
        return tmp_path / "dense"

    return save


@pytest.mark.slow
@pytest.mark.parametrize(("name", "bits"), [("Qwen3Moe", 4.5), ("Qwen3Moe", 5), ("GraniteMoe", 5.5)])
def test_the_experts_of_a_block_get_one_format(hf, vllm, oracle, source, tmp_path, name, bits):
    cls = getattr(oracle("transformers"), f"{name}ForCausalLM")
    sizes = dict(vocab_size=640, hidden_size=64, intermediate_size=64, moe_intermediate_size=64, num_hidden_layers=2)
    heads = dict(num_attention_heads=2, num_key_value_heads=1, num_local_experts=4, num_experts_per_tok=2)
    dense = cls._from_config(cls.config_class(**sizes, **heads, initializer_range=0.1), dtype=torch.bfloat16)
    model = hf.quantize(source(dense), bits=bits, gptq=False, format=CT)
    hf.save(model, tmp_path / "out", CT)
    assert vllm.load(tmp_path / "out") and len(model.quantization_summary.chosen_formats) > 1
    weights = [weight for name, weight in model.named_parameters() if name.endswith(("_proj", "_proj.weight"))]
    assert bits - 0.4 < bits_per_weight(weights) <= bits


@pytest.mark.slow
def test_mxfp6_is_a_candidate_for_vllm_and_float16_leaves_nvfp4(hf, source):
    dense = source(tiny(vocab_size=640))
    assert "MXFP6" in hf.quantize(dense, bits=6.25, gptq=False, format=CT).quantization_summary.chosen_formats
    model = hf.quantize(dense, bits=4.6, gptq=False, format=CT, dtype="float16")
    assert model.quantization_summary.chosen_formats.keys() == {"NVFP4"}


@pytest.mark.slow
@pytest.mark.parametrize(("sizes", "bits"), [({"hidden_size": 96}, 5), ({"intermediate_size": 72}, 9)])
def test_gguf_gets_only_rows_that_it_holds(hf, source, tmp_path, sizes, bits):
    model = hf.quantize(source(tiny(vocab_size=640, **sizes)), bits=bits, gptq=False, format="gguf")
    hf.save(model, tmp_path / "out.gguf")
    assert all(weight.shape[1] % (64 if weight.block_size == 16 else 32) == 0 for weight in packed(model).values())
    assert len(packed(model)) >= 13


@pytest.mark.slow
def test_the_reason_is_given_when_dense_weights_break_the_budget(hf, source):
    with pytest.raises(ValueError, match=r"cannot fit in 5 bits.*stay dense, because gguf cannot express.*down_proj"):
        hf.quantize(source(tiny(vocab_size=640, intermediate_size=72)), bits=5, gptq=False, format="gguf")


@pytest.mark.slow
def test_a_rule_that_spans_layers_is_kept(hf, source, oracle, tmp_path):
    """Servers cannot load Mamba in MX formats, and transformers takes only one scheme in float32."""
    dense = source(architectures.build(oracle("transformers").MambaForCausalLM, "mamba"))
    model = hf.quantize(dense, bits=12, gptq=False, format=CT)
    assert len(model.quantization_summary.chosen_formats) == 1
    assert hf.save(model, tmp_path / "out", CT).format == CT


@pytest.mark.parametrize(("format", "max_bytes"), [(None, 250_000), (CT, 310_000)])
def test_tensors_that_are_carried_along_count(hf, source, tmp_path, format, max_bytes):
    file = source(tiny(vocab_size=640)) / "model.safetensors"
    save_file(load_file(file) | {"mtp.fc.weight": torch.ones(256, 256).bfloat16()}, file, {"format": "pt"})
    save_file({"weight": torch.ones(5000)}, file.with_name("value_head.safetensors"))
    hf.save(hf.quantize(file.parent, max_bytes=max_bytes, gptq=False, format=format), out := tmp_path / "out", format)
    assert "mtp.fc.weight" in load_file(out / "model.safetensors") and (out / "value_head.safetensors").exists()
    assert 0.93 * max_bytes < sum(each.stat().st_size for each in out.glob("*.safetensors")) <= max_bytes


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "max_bytes"), [("llama", 100_000), ("granitemoe", 180_000)])
def test_a_gguf_file_fits_with_its_tokenizer(hf, source, tmp_path, kind, max_bytes):
    model = hf.quantize(source(tiny(kind, vocab_size=640)), max_bytes=max_bytes, gptq=False, format="gguf")
    assert 0.95 * max_bytes < hf.save(model, tmp_path / "out.gguf").nbytes <= max_bytes


def test_a_budget_above_the_dense_size_still_gives_a_packed_checkpoint(hf, source, tmp_path):
    model = hf.quantize(source(tiny(vocab_size=640, num_hidden_layers=1)), bits=20, gptq=False, format=CT)
    assert hf.save(model, tmp_path / "out", CT).format == CT and 0 < len(packed(model)) <= 3


@pytest.mark.parametrize("arguments", [{}, {"gptq": True}, {"bits": 5}])
def test_a_family_that_gguf_lacks_is_refused_before_a_weight_is_read(hf, source, monkeypatch, arguments):
    dense = source(tiny("falcon", vocab_size=640))
    monkeypatch.setattr("mxquant.checkpoint.stored.Stored.__getitem__", lambda *_: pytest.fail("a weight was read"))
    with pytest.raises(ValueError, match=r"GGUF is written for.*FalconForCausalLM"):
        hf.quantize(dense, format="gguf", **arguments)


@pytest.mark.parametrize(
    ("format", "candidates"), [("gguf", None), (CT, None), ("gguf", ["fp6_e3m2", "mxfp4", "mxint8"])]
)
def test_choose_formats_fits_a_file_whose_size_is_text(hf, oracle, source, tmp_path, format, candidates):
    model = oracle("transformers").AutoModelForCausalLM.from_pretrained(source(tiny(vocab_size=640)))
    batches, size = [torch.randint(96, (2, 16))], {"gguf": 130, CT: 230}[format]
    quantize_(model, choose_formats(model, batches, max_bytes=f"{size}kB", format=format, candidates=candidates))
    hf.save(model, out := tmp_path / "out", format)
    assert 900 * size < (out if out.is_file() else out / "model.safetensors").stat().st_size <= 1000 * size


def test_choose_formats_refuses_a_bad_size_or_format(hf):
    model, batches = torch.nn.Linear(64, 64), [torch.randn(4, 64)]
    with pytest.raises(ValueError, match="'large' is not a size"):
        choose_formats(model, batches, max_bytes="large")
    with pytest.raises(ValueError, match="format='onnx' is not supported"):
        choose_formats(model, batches, bits=5, format="onnx")
    with pytest.raises(TypeError, match="needs a transformers model"):
        choose_formats(model, batches, bits=5, format="gguf")
