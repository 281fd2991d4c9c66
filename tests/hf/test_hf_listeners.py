"""`quantize_` on a transformers model when mxquant's plugin cannot be imported."""

import sys

import pytest
import torch
from tiny_models import logits, snapshot, tiny

import mxquant
from mxquant import MXConfig, quantize_


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda patch: patch.setattr("transformers.__version__", "4.57.1"),
            "needs transformers 5.27 or later, not 4.57",
        ),
        (lambda patch: patch.delattr("transformers.core_model_loading.ConversionOps"), "name 'ConversionOps'"),
        (lambda patch: patch.setitem(sys.modules, "transformers.quantizers.base", None), "base halted"),
    ],
)
def test_the_cause_is_reported_and_the_model_is_usable(hf, monkeypatch, tmp_path, damage, message):
    model, expected = tiny(), tiny()
    quantize_(expected, MXConfig())
    for name in [name for name in sys.modules if name.startswith("mxquant.hf")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(mxquant, "hf")
    monkeypatch.setattr("torch.serialization.add_safe_globals", list)  # The classes of a second import must not stay.
    damage(monkeypatch)
    try:
        with pytest.warns(UserWarning, match=f"support for transformers: .*{message}.*mxquant.save can") as caught:
            quantize_(model, MXConfig())
        assert len(caught) == 1
        with pytest.raises(ImportError, match=message):
            mxquant.hf  # noqa: B018
    finally:
        monkeypatch.undo()
    assert torch.equal(logits(model), logits(expected))
    with pytest.raises(TypeError, match=r"mxquant\.save"):
        model.save_pretrained(tmp_path / "folder")
    mxquant.save(model, tmp_path / "file")
    mxquant.load(loaded := tiny(), tmp_path / "file")
    assert snapshot(loaded) == snapshot(expected)


def test_adapters_are_refused_without_our_support_for_peft(oracle, monkeypatch):
    peft = oracle("peft")
    quantize_(model := tiny(), MXConfig())
    monkeypatch.setitem(sys.modules, "mxquant.hf.adapters.layers", None)
    with pytest.raises(ImportError, match=r"support for PEFT.*dequantize_"):
        peft.get_peft_model(model, peft.LoraConfig())
