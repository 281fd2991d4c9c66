"""Decoding under a CUDA graph gives eager decoding's logits. Without a GPU, a replay reruns the captured function."""

import contextlib

import pytest
import torch
from gguf_models import byte_level
from helpers import relative_error
from tiny_models import tiny

import mxquant
from mxquant import cli

on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=on_gpu)])
def where(request):
    return request.param


@pytest.fixture
def graphs(hf, oracle, where, monkeypatch):
    """The module, with a count of its `captures`."""
    module = oracle("mxquant.cli.cuda_graphs")
    capture = module._capture if where == "cuda" else lambda run, device: run
    monkeypatch.setattr(module, "captures", [], raising=False)
    monkeypatch.setattr(module, "_capture", lambda *args: module.captures.append(1) or capture(*args))
    if where == "cpu":
        monkeypatch.setattr(module, "_is_on_gpu", lambda model: True)
        monkeypatch.setattr(module, "_recording_syncs", contextlib.nullcontext)
        monkeypatch.setattr(oracle("transformers").GenerationMixin, "_valid_auto_compile_criteria", lambda *_: True)
    return module


@torch.inference_mode()
def assert_decodes_as_eager(graphs, model):
    mxquant.quantize_(model, mxquant.MXConfig(elem_dtype="int8"))
    prompt = torch.arange(3, 13, device=model.device).unsqueeze(0)
    settings = {"max_new_tokens": 14, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    with graphs.cuda_graph_decoding(model, prompt.numel()) as arguments:
        output = model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=True, **settings, **arguments)
    assert "get_compiled_call" not in vars(model)
    expected = model(output.sequences).logits[:, 9:-1].float().cpu()
    assert relative_error(torch.stack(output.logits, 1), expected) < (0.1 if model.dtype.itemsize == 2 else 1e-3)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "gpt_oss"])
def test_the_graph_is_captured_again_when_the_cache_grows(graphs, where, monkeypatch, kind):
    monkeypatch.setattr(graphs, "_GROWTH", 8)
    assert_decodes_as_eager(graphs, tiny(kind, torch.float32 if where == "cpu" else torch.bfloat16).to(where))
    assert len(graphs.captures) == 2


@pytest.mark.parametrize("where", [pytest.param("cuda", marks=on_gpu)])
def test_a_model_that_waits_for_the_gpu_decodes_eagerly(graphs, where):
    assert_decodes_as_eager(
        graphs, tiny(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}).cuda()
    )
    assert not graphs.captures


def test_beam_search_and_encoder_decoders_are_left_alone(graphs, where):
    beams = tiny()
    beams.generation_config.num_beams = 2
    for model in beams, tiny("t5"):
        with graphs.cuda_graph_decoding(model.to(where), 4) as arguments:
            assert arguments == {}


@pytest.mark.parametrize("where", [pytest.param("cuda", marks=on_gpu)])
def test_the_generate_command_decodes_under_a_graph(graphs, where, tmp_path, capsys):
    tokenizer = byte_level()
    tiny(vocab_size=len(tokenizer), eos_token_id=None).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert cli.main(["generate", str(tmp_path), "Hello", "--device", "cuda", "--max-new-tokens", "8"]) == 0
    assert "8 tokens" in capsys.readouterr().err and len(graphs.captures) == 1
