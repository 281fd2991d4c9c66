"""What the GGUF writer knows before it has a value: its refusals, and the size of each weight and of the file."""

import pytest
import torch
from gguf_models import INT8, MXFP4, NVFP4, build, byte_level

from mxquant import MXConfig, MXTensor


@pytest.fixture(scope="module")
def writer(hf, oracle):
    oracle("gguf")
    return hf.formats.gguf


def on_meta(*args, **changes):
    with torch.device("meta"):
        return build(*args, **changes)


@pytest.mark.parametrize(("family", "config"), [("Qwen3Moe", NVFP4), ("Qwen2Moe", MXFP4), ("GraniteMoe", MXFP4)])
def test_a_meta_model_gives_the_size_of_the_file(hf, writer, tmp_path, family, config):
    def size_without_weights(model):
        weights = sum(writer.stored_bytes(weight, name, model) for name, weight in model.named_parameters())
        return writer.write(model, model.state_dict(), byte_level()).nbytes - weights

    empty = on_meta(family, config, INT8)
    export = writer.write(empty, empty.state_dict(), byte_level())
    assert export.nbytes == hf.save(build(family, config, INT8), tmp_path / "m.gguf", tokenizer=byte_level()).nbytes
    # The header is padded to a multiple of 32 bytes.
    assert abs(size_without_weights(empty) - size_without_weights(on_meta(family, MXFP4))) < 32
    with pytest.raises(ValueError, match="never loaded"):
        export.write_file(tmp_path / "empty.gguf")


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_size_of_one_weight(writer, device):
    x = torch.ones(32, 64, dtype=torch.bfloat16, device=device)
    packed = [MXTensor.from_hp(x, elem_dtype) for elem_dtype in ("fp4_e2m1", "fp6_e2m3", "int8")]
    assert [8 * writer.stored_bytes(weight) / weight.numel() for weight in (*packed, x, x[0])] == [
        4.25,
        8.5,
        8.5,
        16,
        32,
    ]
    with pytest.raises(ValueError, match="no type for fp8_e4m3"):
        writer.stored_bytes(MXTensor.from_hp(x, "fp8_e4m3"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: on_meta().model, "not for LlamaModel"),
        (lambda: on_meta(hidden_act="gelu"), "hidden_act='gelu'"),
        (lambda: on_meta(vocab_size=600), "has 600 embeddings"),
        (lambda: on_meta(config=MXConfig(elem_dtype="fp6_e3m2")), "no type for fp6_e3m2"),
        (lambda: on_meta("Mistral", NVFP4, intermediate_size=96), "rows have 96 values"),
    ],
)
def test_a_meta_model_is_refused(writer, make, message):
    with pytest.raises(ValueError, match=message):
        writer.write(model := make(), model.state_dict(), byte_level())
