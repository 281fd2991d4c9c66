import copy

import pytest
from fused_models import build


@pytest.fixture
def pair(hf):
    """Takes the arguments of `build`, and returns a fused model, its summary, and an unfused twin."""

    def make(*args, **kwargs):
        twin = build(*args, **kwargs)
        summary = hf.fuse_(model := copy.deepcopy(twin))
        assert summary.layers == twin.config.get_text_config().num_hidden_layers, summary
        return model, summary, twin

    return make
