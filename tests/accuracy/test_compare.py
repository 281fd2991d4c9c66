import copy
import math
import re
from xml.etree import ElementTree

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from helpers import relative_error
from tiny_models import example, snapshot, tiny
from torch import nn

import mxquant
from mxquant import MXConfig, MXTrainingConfig, compare, quantize_
from mxquant.accuracy.report import Layer, Report


def quantized(model, config=None, filter_fn=None):
    model = copy.deepcopy(model)
    quantize_(model, config or MXConfig(), filter_fn)
    return model


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(64, 32))


def test_a_plain_module():
    dense, x = mlp(), torch.randn(300, 64)
    other, before = quantized(dense), snapshot(dense)
    report = compare(dense, other, x.split(200))
    assert dense.training and snapshot(dense) == before
    assert all(p.requires_grad and p.grad is None for p in dense.parameters())
    assert (report.dense_bytes, report.quantized_bytes) == (4 * (96 * 64 + 96), 96 * 34 + 4 * 96)
    assert report.kl is report.perplexity is None
    with torch.no_grad():
        assert report.output_error == pytest.approx(relative_error(other.eval()(x), dense.eval()(x)), rel=1e-4)
        layer, hidden = report.layers[1], dense[:3](x)
        assert (layer.name, layer.module, layer.quantized_bytes) == ("3.weight", "3", 32 * 34)
        assert layer.output_error == pytest.approx(relative_error(other[3](hidden), dense[3](hidden)), rel=1e-4)
        assert layer.weight_error == pytest.approx(relative_error(other[3].weight.dequantize(), dense[3].weight))
    assert mxquant.compare is compare


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_language_models_agree_with_transformers_and_torch(oracle, kind):
    oracle("transformers")
    dense, ids, mask = tiny(kind, torch.float32), torch.randint(96, (8, 24)), torch.ones(8, 24, dtype=torch.long)
    other, mask[1:, 15:] = quantized(dense), 0
    report = compare(dense, other, [{"input_ids": ids, "attention_mask": mask}])
    with torch.no_grad():
        a, b = (model(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)) for model in (dense, other))
    p, q = (output.logits[mask == 1].log_softmax(-1) for output in (a, b))
    assert report.kl == pytest.approx(F.kl_div(q, p, log_target=True, reduction="batchmean").item(), rel=1e-3)
    assert (report.dense_perplexity, report.perplexity) == pytest.approx((math.exp(a.loss), math.exp(b.loss)), rel=1e-4)
    assert report.top1_agreement == pytest.approx((p.argmax(1) == q.argmax(1)).float().mean().item())
    assert sum(layer.share for layer in report.layers) == pytest.approx(1)


def test_masks_in_tuples_and_ignored_labels(oracle):
    oracle("transformers")
    dense, ids = tiny("llama", torch.float32), torch.randint(96, (3, 12))
    other, mask = quantized(dense), torch.arange(12) >= torch.tensor([[0], [7], [3]])
    assert compare(dense, other, [(ids, mask)]) == compare(dense, other, [{"input_ids": ids, "attention_mask": mask}])
    batch = {"input_ids": ids, "labels": ids.masked_fill(~mask, -100)}
    assert compare(dense, other, [batch]).dense_perplexity == pytest.approx(dense(**batch).loss.exp().item(), rel=1e-4)


@pytest.mark.parametrize("given", ["labels", "decoder_attention_mask"])
def test_a_decoder_has_its_own_padding(oracle, given):
    transformers = oracle("transformers")
    config = transformers.T5Config(vocab_size=96, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4)
    dense, ids = transformers.T5ForConditionalGeneration(config).eval(), torch.randint(96, (2, 12))
    other, source, target = quantized(dense), *(torch.arange(12) < torch.tensor([[[12], [3]], [[4], [12]]]))
    batch = {"input_ids": ids, "attention_mask": source, "decoder_input_ids": ids}
    batch[given] = ids.masked_fill(~target, -100) if given == "labels" else target
    with torch.no_grad():
        expected = relative_error(other(**batch).logits[target], dense(**batch).logits[target])
    assert compare(dense, other, [batch]).output_error == pytest.approx(expected, rel=1e-4)


def test_both_models_draw_the_same_noise():
    dense = mlp()
    dense[0].register_forward_hook(lambda module, args, y: y + torch.randn_like(y))
    assert compare(dense, quantized(dense, MXConfig(elem_dtype="int8")), [torch.randn(64, 64)]).output_error < 0.02


def test_a_compiled_model_is_the_one_inside():
    dense, x = mlp(), [torch.randn(8, 64)]
    other = quantized(dense)
    assert compare(dense, torch.compile(other, backend="eager"), x) == compare(dense, other, x)


def test_a_divergence_below_float32s_precision_is_not_negative():
    dense, x = (
        nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 50)).requires_grad_(False),
        torch.randint(50, (9, 2, 5)),
    )
    dense[1].weight.mul_(1e-5)
    assert all(0 <= compare(dense, quantized(dense), ids).kl < 1e-6 for ids in x)


def test_shares_are_what_each_layer_costs_alone(oracle):
    oracle("transformers")
    dense, ids, config = tiny("llama", torch.float32), torch.randint(96, (32, 32)), MXConfig(elem_dtype="fp6_e3m2")
    report = compare(dense, quantized(dense, config, lambda module, fqn: "mlp" in fqn), [ids])
    costs = [
        compare(dense, quantized(dense, config, lambda _, fqn, layer=layer: fqn == layer.module), [ids]).kl
        for layer in report.layers
    ]
    assert max(costs) > 2 * min(costs)
    assert [layer.share for layer in report.layers] == pytest.approx([c / sum(costs) for c in costs], abs=0.05)


class Sum(nn.Module):
    def __init__(self):
        super().__init__()
        self.quiet, self.loud, self.unused = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        return {"sum": self.quiet(x) + 3 * self.loud(x), "count": len(x)}


def test_equal_errors_hurt_unequally():
    dense = Sum()
    with torch.inference_mode():
        report = compare(dense, quantized(dense), [torch.randn(2000, 64)])
    assert [layer.share for layer in report.layers] == [pytest.approx(s, abs=0.02) for s in (0.1, 0.9)] + [None]
    assert [layer.module for layer in report.worst(2)] == ["loud", "quiet"] and report.layers[2].output_error is None


def test_without_gradients_layers_rank_by_their_own_error():
    with torch.inference_mode():
        dense = mlp()
    with pytest.warns(UserWarning, match="no shares.*the backward pass failed"):
        report = compare(dense, quantized(dense), [torch.randn(50, 64)])
    assert [layer.share for layer in report.layers] == [None, None]
    assert report.worst()[0].output_error > report.worst()[1].output_error > 0


@pytest.mark.parametrize("cause", ["no_grad", "training"])
def test_one_layer_without_gradients_is_not_taken_for_harmless(cause):
    dense = mlp()
    other = quantized(dense)
    if cause == "no_grad":
        dense[0].forward = torch.no_grad(dense[0].forward)
    else:
        quantize_(dense[0], MXTrainingConfig())
    with pytest.warns(UserWarning, match=r"no shares.*0\.weight is used without gradients"):
        assert [layer.share for layer in compare(dense, other, [torch.randn(50, 64)]).layers] == [None, None]


def test_only_language_models_get_a_perplexity(oracle):
    oracle("transformers")
    vit = tiny("vit", torch.float32)
    report = compare(vit, quantized(vit), [example(vit)])
    assert report.kl > 0 and report.perplexity is None
    plain, ids = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 50)), torch.randint(50, (2, 9))
    loss = F.cross_entropy(plain(ids)[:, :-1].mT, ids[:, 1:])
    assert compare(plain, quantized(plain), [ids]).dense_perplexity == pytest.approx(loss.exp().item())
    report = compare(plain, copy.deepcopy(plain), [ids])
    assert (report.kl, report.output_error, report.layers) == (0, 0, ())


def test_mistaken_arguments():
    dense, x = mlp(), [torch.randn(4, 64)]
    other = quantized(dense)
    for pair in (other, dense), (other, other):
        with pytest.raises(ValueError, match=r"0\.weight is quantized in the dense model.*deepcopy"):
            compare(*pair, x)
    with pytest.raises(ValueError, match=r"the dense one has no 3\.weight of shape \(32, 64\)"):
        compare(dense[:1], other, x)
    with pytest.raises(ValueError, match=r"outputs have shapes \(4, 32\) and \(4, 64\)"):
        compare(dense, other[:1], x)
    with pytest.raises(TypeError, match=r"quantized must be a torch\.nn\.Module, not Summary"):
        compare(dense, quantize_(mlp(), MXConfig()), x)
    with pytest.raises(ValueError, match="batch 1 gives the dense model's output a NaN"):
        compare(dense, other, [*x, torch.full((4, 64), torch.nan)])
    with pytest.raises(ValueError, match="every batch is empty"):
        compare(dense, other, [torch.empty(0, 64)])


REPORT = Report(
    tuple(
        Layer(f"blocks.{i // 2}.{'up' if i % 2 == 0 else 'down'}.weight", "fp4_e2m1", 16384, 2176, 0.11, 0.07, share)
        for i, share in enumerate((0.1, 0.6, 0.3, None))
    ),
    *(65536, 8704, 0.123, 0.0456, 0.9, 20.0, 21.5),
)


def test_table():
    assert_expected_inline(
        REPORT.table(3),
        """\
Size             65.5 kB -> 8.7 kB
Output error     12.3%
KL divergence    0.0456
Same top choice  90.0%
Perplexity       20.00 -> 21.50

Weight                    Type    Size  Weight error  Output error  Share
blocks.0.down.weight  fp4_e2m1  2.2 kB         11.0%          7.0%  60.0%
blocks.1.up.weight    fp4_e2m1  2.2 kB         11.0%          7.0%  30.0%
blocks.0.up.weight    fp4_e2m1  2.2 kB         11.0%          7.0%  10.0%
and 1 more""",
    )


def test_plot(oracle):
    (ax,) = REPORT.plot(oracle("matplotlib.figure").Figure().subplots()).axes
    bars = {round(bar.get_center()[0]): bar.get_height() for bar in ax.patches}
    assert bars == pytest.approx({0: 10, 1: 60, 2: 30, 3: 0})
    assert [text.get_text() for text in ax.get_legend().texts] == ["up", "down"]
    assert ax.get_title("left").startswith("1: blocks.0.down    2: blocks.1.up")


def test_a_notebook_shows_the_reports_figures_in_tables_with_names_escaped():
    layers = [Layer(f"<b>{i}</b>&.weight", "int8", 4000, 1000, 0.1, i / 100, None) for i in range(12)]
    report = Report(tuple(layers), 48000, 12000, 0.25, 0.5, 0.75, 10.0, 11.0)
    page = ElementTree.fromstring(f"<div>{report._repr_html_()}</div>")
    rows = [[cell.text for cell in row] for row in page.iter("tr")]
    assert [*rows, [page.find("p").text]] == [re.split(r"  +", line) for line in repr(report).splitlines() if line]
    assert rows[6][0] == "<b>11</b>&.weight" and page.find(".//b") is None


def test_the_output_to_score_can_be_chosen(oracle):
    transformers, sizes = oracle("transformers"), dict(hidden_size=32, intermediate_size=64, num_attention_heads=2)
    dense = transformers.BertModel(transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)).eval()
    quantize_(packed := copy.deepcopy(dense), "mxfp4")
    ids = torch.randint(50, (6, 9))
    with torch.no_grad():
        exact, rounded = dense(ids), packed(ids)
    for output, part in [
        (None, lambda out: out.last_hidden_state),
        ("pooler_output", lambda out: out.pooler_output),
        (-1, lambda out: out.pooler_output),
        (lambda out: out[0].mean(1), lambda out: out[0].mean(1)),
    ]:
        report = compare(dense, packed, [ids], output=output)
        expected = (part(rounded) - part(exact)).norm() / part(exact).norm()
        assert report.output_error == pytest.approx(float(expected), rel=1e-3)
        shares = {layer.module: layer.share for layer in report.layers}
        assert bool(shares["pooler.dense"]) == (output in ("pooler_output", -1))
    with pytest.raises(ValueError, match=r"output='logits' is not in .* has 'last_hidden_state'"):
        compare(dense, packed, [ids], output="logits")
    with pytest.raises(TypeError, match="output must be a name"):
        compare(dense, packed, [ids], output=1.5)
