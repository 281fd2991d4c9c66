"""If quantize_ succeeds, the model runs: each transformers architecture that can be made tiny, and its dense twin.

Quantization-aware training of each must also see the weights that are then packed.
"""

import copy

import architectures
import numpy as np
import pytest
import torch
from helpers import relative_error

from mxquant import MXConfig, MXTrainingConfig, dequantize_, quantize_

# About nine tenths of what transformers 5.27 allows.
LEAST_ARCHITECTURES = 330
LEAST_HEADS = {"ForMaskedLM": 40, "ForSequenceClassification": 110}
TOLERANCE = 5e-3  # A misread weight costs 0.1 or more. Gemma 4, whose attention is unscaled, reaches 2e-3.
# Changing the dense model's weights by 1e-5 moves its own gradient by up to 5%, so only its outputs are compared.
UNSTABLE_GRADIENTS = {"GroupViTModel"}


def output(model, training):
    torch.manual_seed(0)
    np.random.seed(0)  # Speech models draw their masks from it.
    with torch.set_grad_enabled(training):
        outputs = model.train(training)(**architectures.inputs(model))
    return next(x for x in outputs.values() if isinstance(x, torch.Tensor) and x.is_floating_point())


def results(model):
    """The output in evaluation; and in training, the output and the gradient of all that is trainable."""
    found = [output(model, training) for training in (False, True)]
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # A final norm makes the sum of squares a constant, whose gradient is only rounding noise.
    direction = torch.randn(found[-1].shape, generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad(found[-1], trainable, direction, materialize_grads=True)
    return [*(x.detach() for x in found), torch.cat([gradient.flatten() for gradient in gradients])]


def errors(model):
    dequantize_(twin := copy.deepcopy(model))
    expected = results(twin)
    return list(map(relative_error, results(model), expected))


def build(transformers, name, kind):
    torch.manual_seed(0)
    return architectures.build(getattr(transformers, name), kind)


def works_when_dense(transformers, name, kind):
    """False if the small settings or the inputs do not suit the architecture, or if it needs another library."""
    try:
        return all(x.isfinite().all() and x.any() for x in results(copy.deepcopy(build(transformers, name, kind))))
    except Exception:
        return False


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_architecture_acts_as_its_dequantized_twin(oracle):
    transformers, covered, failures = oracle("transformers"), {}, {}
    for name, kind in architectures.model_classes(oracle("transformers.models.auto.modeling_auto")).items():
        model = None
        try:
            model = build(transformers, name, kind)
            trained = quantize_(model, MXTrainingConfig(forward=MXConfig())).quantized
            expected = output(model, training=False)
            assert quantize_(model, MXConfig()).quantized == trained
            if trained:
                assert torch.equal(output(model, training=False), expected), "packing changed what was trained"
                found = errors(model)[: 2 if name in UNSTABLE_GRADIENTS else 3]
                assert all(error < TOLERANCE for error in found), found
                covered[name] = kind
        except Exception as error:
            if model is not None and works_when_dense(transformers, name, kind):
                failures[name] = repr(error)
    counts = {head: sum(name.endswith(head) for name in covered) for head in LEAST_HEADS}
    print(f"{len(set(covered.values()))} architectures in {len(covered)} classes, of which {counts}")
    assert not failures, "\n".join(f"{name}: {failure}" for name, failure in failures.items())
    assert len(set(covered.values())) >= LEAST_ARCHITECTURES
    assert all(counts[head] >= least for head, least in LEAST_HEADS.items()), counts
