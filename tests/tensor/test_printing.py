"""The reprs of tensors and of the modules that hold them."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from expecttest import assert_expected_inline
from tiny_models import tiny
from torch import nn
from torch._subclasses import FakeTensorMode

import mxquant
from mxquant import Float8Config, MXConfig, MXTensor, dequantize_, ops, quantize_

CONFIGS = ["mxfp4", "mxfp6", "nvfp4", MXConfig(hadamard=True), Float8Config()]


def assert_prints_as_dense(t, dense=None):
    """torch's own repr of a subclass with the same name, and so the same indent, is the oracle."""
    dense = t.dequantize() if dense is None else dense
    expected = repr(dense.as_subclass(type(type(t).__name__, (torch.Tensor,), {})))
    assert repr(t).startswith(expected[: expected.rindex("]") + 1] + ",")


@pytest.mark.parametrize("config", CONFIGS, ids=str)
@pytest.mark.parametrize("shape, axis", [((5,), 0), ((3, 40), 1), ((4001,), 0), ((300, 70), 1), ((2, 500, 99), 1)])
def test_values_print_as_torch_prints_them(config, shape, axis):
    assert_prints_as_dense(MXTensor.from_hp(torch.randn(shape), config, axis=axis))


@pytest.mark.parametrize(
    "options",
    [dict(precision=1), dict(edgeitems=1), dict(edgeitems=0), dict(threshold=10**5), dict(sci_mode=True, linewidth=40)],
)
def test_print_options_apply(options):
    t = MXTensor.from_hp(torch.randn(50, 70, dtype=torch.bfloat16))
    with torch._tensor_str.printoptions(**options):
        assert_prints_as_dense(t)


def test_views_and_joined_experts_print_their_own_values():
    t = torch.stack([MXTensor.from_hp(torch.randn(90, 200) * 3**i, "nvfp4") for i in range(4)])
    for view in (
        lambda t: t,
        lambda t: t.mT[1:, 32:],
        lambda t: t.view(-1),
        lambda t: t[:, ::7, 3:90],
        lambda t: t[..., 5],
    ):
        assert_prints_as_dense(view(t), view(t.dequantize()))
    assert_prints_as_dense(t[0, :1].expand(50, -1)[:, 1:], t.dequantize()[0, :1].expand(50, -1)[:, 1:])
    assert repr(t[3, 2, 1]).startswith(f"DecodedView({t.dequantize()[3, 2, 1]:.4f}, shape=()")


def test_a_large_tensor_is_not_decoded_whole(monkeypatch):
    t, sizes, dequantize = MXTensor.from_hp(torch.randn(512, 1024)), [], ops.dequantize
    monkeypatch.setattr(ops, "dequantize", lambda *args: sizes.append((out := dequantize(*args)).numel()) or out)
    repr(t), repr(t.view(-1))
    assert sizes == [7 * 7 * 32, 7 * 32]


def test_the_text_of_tensors_with_and_without_values():
    t = MXTensor.from_hp(torch.tensor([[0.4, -1.1, 6.0], [torch.nan, 0, 0]]))
    config = MXConfig(activation_dtype="int8")
    tensors = [t, t[:0], nn.Parameter(MXTensor.from_hp(torch.empty(64, 8, device="meta"), config, axis=0))]
    assert_expected_inline(
        "\n".join(f"{each}" for each in tensors),
        """\
MXTensor([[ 0.5000, -1.0000,  6.0000],
          [    nan,     nan,     nan]], format=fp4_e2m1/32/e8m0/floor,
         shape=(2, 3), dtype=torch.float32)
MXTensor([], format=fp4_e2m1/32/e8m0/floor, shape=(0, 3), dtype=torch.float32)
MXTensor(..., format=fp4_e2m1/32/e8m0/even, axis=0, activations=int8,
         shape=(64, 8), dtype=torch.float32, device='meta', requires_grad=True)""",
    )
    outside = repr(t)
    with FakeTensorMode():
        assert repr(MXTensor.from_hp(torch.empty(2, 3))).startswith("MXTensor(..., format=")
        assert repr(t) == outside
    t.qdata.untyped_storage().resize_(0)
    assert repr(t).startswith("MXTensor(..., format=")


def mixed_model():
    model = nn.Sequential(nn.Embedding(8, 64), nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 8))
    configs = MXConfig(elem_dtype="int8"), MXConfig(round_scales_to_power_of_2=False, activation_dtype="fp4_e2m1")
    for layer, config in zip(model, [*configs, MXConfig(block_size=64)], strict=False):
        quantize_(layer, config, lambda module, fqn: True)
    return model


def test_a_model_shows_its_packed_layers_and_so_do_its_copies():
    model = mixed_model()
    text = repr(model)
    assert_expected_inline(
        text,
        """\
Sequential(
  (0): Embedding(8, 64, weight=mxint8)
  (1): Linear(in_features=64, out_features=64, bias=True, weight=nvfp4, activations=fp4_e2m1)
  (2): Linear(in_features=64, out_features=64, bias=True, weight=fp4_e2m1/64/e8m0/even)
  (3): Linear(in_features=64, out_features=8, bias=True)
)""",
    )
    torch.save(model, file := io.BytesIO())
    with torch.serialization.safe_globals([nn.Sequential, nn.Embedding, nn.Linear]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    copies = [copy.deepcopy(model), loaded]
    dequantize_(model)
    assert "weight=" not in repr(model) and b"mxquant" not in pickle.dumps(model)
    assert [repr(each) for each in copies] == [text, text]


def test_torchaos_quantize_labels_layers_and_a_model_made_dense_by_hand_unpickles_without_mxquant():
    from torchao.quantization import quantize_ as torchao_quantize_

    torchao_quantize_(model := nn.Sequential(nn.Linear(64, 8)), MXConfig())
    assert "weight=mxfp4" in repr(model)
    model[0].weight = nn.Parameter(model[0].weight.dequantize())
    assert b"mxquant" not in (stored := pickle.dumps(model))
    assert repr(pickle.loads(stored)) == repr(model) == repr(nn.Sequential(nn.Linear(64, 8)))


def test_a_label_does_not_keep_its_module_alive():
    model = mixed_model()
    layer = weakref.ref(model[1])
    gc.disable()
    try:
        del model
        assert layer() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "kind, line",
    [
        ("llama", "(q_proj): Linear(in_features=64, out_features=64, bias=False, weight=mxfp4)"),
        ("mixtral", "gate_up_proj=mxfp4, down_proj=mxfp4"),
        ("gpt_oss", "GptOssExperts(gate_up_proj=mxfp4, down_proj=mxfp4)"),
    ],
)
def test_transformers_layers_show_their_formats_however_they_were_packed(hf, kind, line, tmp_path):
    model, other = tiny(kind), tiny(kind)
    dense = repr(other)
    other.save_pretrained(tmp_path / "dense")
    quantize_(model, MXConfig())
    assert line in repr(model) and repr(other) == dense
    mxquant.save(model, tmp_path / "packed.safetensors")
    mxquant.load(other, tmp_path / "packed.safetensors")
    assert repr(other) == repr(model) == repr(hf.load(tmp_path / "dense", MXConfig()))
