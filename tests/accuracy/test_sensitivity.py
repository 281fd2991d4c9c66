"""Where gradients do not show a layer's effect, `compare` and `choose_formats` go by each layer's own error."""

import copy

import pytest
import torch
from torch import nn

from mxquant import MXConfig, choose_formats, compare, quantize_


class Model(nn.ModuleList):
    def __init__(self, wiring):
        super().__init__(nn.Linear(64, 64) for _ in range(3))
        self.wiring = wiring

    def forward(self, x):
        return self.wiring(*self, x)


BLIND = {
    "round at the end": lambda a, b, c, x: (100 * c(b(a(x)))).round(),
    "sign in the middle": lambda a, b, c, x: c(b(a(x)).sign()),
    "one rounded output": lambda a, b, c, x: ((100 * b(a(x))).round(), c(x)),
    "a detached branch": lambda a, b, c, x: b(a(x)).detach() + c(x),
    "a gradient that is NaN": lambda a, b, c, x: c(b(a(x))) + (0 * a(x)).sqrt(),
}


def quantized(dense, config):
    quantize_(model := copy.deepcopy(dense), config)
    return model


@pytest.mark.parametrize("wiring", BLIND)
def test_the_budget_is_used_and_no_layer_is_called_harmless(wiring):
    dense, batches = Model(BLIND[wiring]), list(torch.randn(2, 100, 64))
    with pytest.warns(UserWarning, match="own error, since .*gradient"):
        model = quantized(dense, choose_formats(dense, batches, bits=8.25))
    assert [layer.weight.elem_dtype for layer in model] == ["int8"] * 3
    with pytest.warns(UserWarning, match="own error, since .*gradient"):
        report = compare(dense, quantized(dense, MXConfig()), batches)
    assert all(layer.share is None and layer.output_error > 0.05 for layer in report.layers)


def test_an_output_that_no_rounding_changes_still_gives_a_ranking():
    dense = Model(lambda a, b, c, x: (1e-6 * c(b(a(x)))).round())
    with pytest.warns(UserWarning, match="the output's gradient is zero"):
        model = quantized(dense, choose_formats(dense, [torch.randn(100, 64)], bits=8.25))
    assert [layer.weight.elem_dtype for layer in model] == ["int8"] * 3


def test_a_layer_that_the_output_ignores_has_no_share(recwarn):
    dense = Model(lambda a, b, c, x: b(a(x)) + 0 * c(x))
    shares = [layer.share for layer in compare(dense, quantized(dense, MXConfig()), [torch.randn(100, 64)]).layers]
    assert shares[2] == 0 and min(shares[:2]) > 0.2 and not recwarn
