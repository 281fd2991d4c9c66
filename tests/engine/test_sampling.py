"""Choosing tokens against transformers' logits processors, and drafting them by prompt lookup."""

import math
import random
import types

import pytest
import torch

from mxquant.engine.lookup import PromptLookup
from mxquant.engine.sampling import Sampling, TokenChooser


def processed(transformers, logits, sampling):
    warpers = [
        transformers.TemperatureLogitsWarper(float(sampling.temperature)),
        transformers.TopKLogitsWarper(sampling.top_k or logits.shape[1]),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ]
    return transformers.LogitsProcessorList(warpers)(None, logits.double()).softmax(-1)[0]


@pytest.mark.parametrize("size", [7, 2501])
@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling(0.3),
        Sampling(top_k=5),
        Sampling(1e9, top_k=3),
        Sampling(top_p=0.9),
        Sampling(top_p=0.0),
        Sampling(4, top_p=0.5),
        Sampling(min_p=0.05),
        Sampling(1.5, 40, 0.8, 0.1),
    ],
    ids=str,
)
def test_the_distribution_is_transformers(kernels, oracle, size, sampling):
    logits, draws = 3 * torch.randn(1, size) - 20, 400
    logits[0, 2] = -math.inf
    wanted = processed(oracle("transformers"), logits, sampling)
    choose = TokenChooser(draws, sampling)
    # With evenly spread numbers, the tokens are the quantiles of the distribution.
    uniforms = (torch.arange(draws, dtype=torch.float64) + 0.5) / draws
    choose._random = types.SimpleNamespace(random=iter(uniforms.tolist()).__next__)
    tokens, ends = torch.tensor(choose(logits.expand(draws, -1))), wanted.cumsum(0)
    assert wanted[tokens].min() > 0
    assert ((ends - wanted)[tokens] <= uniforms + 1e-5).all() and (uniforms <= ends[tokens] + 1e-5).all()


def test_ties_at_the_threshold(kernels):
    logits = torch.zeros(300, 40).index_fill(1, torch.arange(10, 40), -math.inf)
    assert set(TokenChooser(300, Sampling(top_p=0.45))(logits)) == {5, 6, 7, 8, 9}
    assert set(TokenChooser(300, Sampling(top_k=2))(logits)) == set(range(10))


def test_greedy_choice_is_argmax(kernels):
    logits = torch.randn(6, 1003).round()
    logits[1, 1002], logits[2, 77], logits[3], logits[4, 1001] = 9, math.nan, -math.inf, math.nan
    assert TokenChooser(6, None)(logits) == logits.argmax(-1).tolist()
    assert TokenChooser(2, None)(logits[:2]) == logits[:2].argmax(-1).tolist()


@pytest.mark.parametrize("row", [[0, math.nan], [0, math.inf], [-math.inf, -math.inf]])
def test_scores_that_give_no_distribution(row):
    with pytest.raises(RuntimeError, match="cannot sample a token"):
        TokenChooser(1, Sampling())(torch.tensor([row]))


def speculate(prompt, answer, limit=7):
    """The steps and the rejected draft tokens that it takes to write the answer."""
    lookup, done, steps, rejected = PromptLookup(prompt, 0.4), 0, 0, 0
    while done < len(answer):
        draft = lookup.draft(min(limit, len(answer) - done - 1))
        accepted = next((i for i, token in enumerate(draft) if token != answer[done + i]), len(draft))
        for token in answer[done : done + accepted + 1]:
            lookup.append(token)
        done, steps, rejected = done + accepted + 1, steps + 1, rejected + len(draft) - accepted
    return steps, rejected


def test_lookup_drafts_repeats_and_stops_while_drafts_fail():
    numbers = random.Random(0)
    text = numbers.choices(range(1000), k=400)
    assert speculate(text, text)[0] < 65
    assert speculate([1], [2, 3] * 100)[0] < 40
    # With four different tokens, long matches are everywhere and predict nothing.
    noise = numbers.choices(range(4), k=3000)
    assert speculate(noise[:2000], noise[2000:])[1] < 100
    assert speculate(noise + text, noise[::-1][:300] + text)[0] < 300 + 90
