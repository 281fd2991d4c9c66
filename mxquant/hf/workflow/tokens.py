"""Token windows for calibrating and scoring a language model: from a text file, or from the model itself."""

import array
import contextlib
import re
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm
from transformers import GenerationConfig

from mxquant.accuracy.batches import evaluating, overriding

WINDOW = 512
FEWEST_TOKENS = 512
_TOKENS_A_FEATURE, _MOST_TOKENS = 16, 16384
SAMPLE_LENGTH = 256  # Twice as many samples of half a window are more varied, and cheaper to draw.
# Choosing formats needs little text, of every kind: one short sample from each opening and question below.
CHOOSING_TOKENS, CHOOSING_LENGTH = 46 * 48, 48

# A tokenizer needs about 100 bytes for each character, so it gets pieces of this size, which end before a space.
_PIECE = re.compile(r".{1,32768}[^ ]{0,256}", re.DOTALL)

# Samples start from many kinds of text, since a model that is calibrated on one kind gets worse on the others.
# A third of them are code, which has the most tokens that prose lacks.
_OPENINGS = (
    "The history of the city begins in the year",
    "import os\nimport sys\n\n\ndef _",
    "She opened the door and saw that the room was",
    '    def close(self, force=False):\n        """Release the',
    "Question: What is the difference between a virus and",
    "#include <stdio.h>\n#include <stdlib.h>\n\nstatic int",
    "WASHINGTON - Officials said on Tuesday that the new",
    "        except OSError as error:\n            if",
    "Theorem 2. Let f be a continuous function on",
    "Released in 1997, the album reached number",
    "# This loop keeps the invariant that every item before\n# the",
    "Abstract. We measured the effect of temperature on",
    "He was born in a small village in the north",
    "            raise ValueError(msg % name)\n        return self._",
    "To solve this problem, first multiply 12 by",
    "La ville est connue pour son histoire et",
    "function render(items) {\n  const result =",
    "This species is found in forests and rivers of",
    'def merge(first, second, key=None):\n    """Return the two sequences as one.\n\n    >>>',
    "I have been thinking a lot lately about why my",
    "During the war, the army advanced towards the",
    "    while lo < hi:\n        mid = (lo + hi) // 2\n",
    "## Installation\n\nTo install the package, run",
    "In the second half of the season, the team",
    'class Parser:\n    """Read the tokens of a',
    "Critics gave the film mixed reviews, and",
    "public static void main(String[] args) {\n",
    "Ingredients:\n- 2 cups of flour\n-",
    "The court held that the contract was not valid because",
    "        if not isinstance(data, dict):\n",
    "Die Geschichte der Stadt beginnt im Jahr",
    "The company reported that its revenue for the quarter",
    '{\n  "name": "example",\n  "version":',
    '"I don\'t know," he said. "Maybe we',
    "Patients with the disease are usually treated with a",
    "SELECT name, COUNT(*) FROM orders",
    "User: Can you help me write a letter to",
    "这座城市的历史可以追溯到",
)
_QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that removes duplicates from a list.",
    "A train covers 180 km in 2.5 hours. What is its average speed?",
    "Give me three tips for a job interview.",
    "Who was Marie Curie, and what is she known for?",
    "Write a short story about a lighthouse keeper.",
    "What is the difference between weather and climate?",
    "Rewrite this more politely: send me the report by Friday.",
)
# The KV cache for sampling may take about as much memory as calibrating on those tokens will, within these bounds.
_CACHE_BYTES_A_TOKEN, _LEAST_CACHE_BYTES, _CACHE_BYTES = 1 << 14, 48 << 20, 256 << 20
_FEWEST_ROWS, _MOST_ROWS = 4, 64


def calibration_count(model: Any) -> int:
    """How many tokens to calibrate on. A Hessian needs several for each input, and an MLP has the most inputs."""
    width = getattr(model.config.get_text_config(), "hidden_size", None) or _MOST_TOKENS
    return min(_MOST_TOKENS, max(2 * WINDOW, _TOKENS_A_FEATURE * width // WINDOW * WINDOW))


def window_length(model: Any, wanted: int = WINDOW) -> int:
    """`wanted`, or the model's context length if that is shorter."""
    return min(wanted, getattr(model.config.get_text_config(), "max_position_embeddings", None) or wanted)


def vocabulary(model: Any) -> int | None:
    """How many token ids the model can look up, if it says."""
    with contextlib.suppress(NotImplementedError, AttributeError):
        return model.get_input_embeddings().num_embeddings
    return getattr(model.config.get_text_config(), "vocab_size", None)


def check_ids(ids: Tensor, model: Any, tokenizer: Any, source: str) -> None:
    """Refuse tokens that the model has no embedding for. Many tokenizers have spare ones, which do no harm unused."""
    size, largest = vocabulary(model), int(ids.max())
    if size is not None and largest >= size:
        raise ValueError(
            f"{source} gives the token {tokenizer.convert_ids_to_tokens(largest)!r} with id {largest}, but the model's "
            f"vocabulary ends at {size - 1}; use the model's own tokenizer, or if tokens were added to that, save the "
            "model after resize_token_embeddings(len(tokenizer))"
        )


def windows(text: str, tokenizer: Any, count: int, length: int, source: str = "the text") -> list[Tensor]:
    """Up to `count` windows of token ids, each [1, length], that do not overlap and are spread over the whole text."""
    ids = array.array("i")
    for piece in _PIECE.finditer(text):
        ids.extend(tokenizer(piece[0], add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"])
    start = _start(tokenizer)
    if len(ids) < max(length, FEWEST_TOKENS):
        raise ValueError(
            f"{source} is too short: it has {len(ids)} tokens, and at least {max(length, FEWEST_TOKENS)} are needed "
            f"({count * length} are used if it has them)"
        )
    size = length - len(start)
    available = len(ids) // size
    count = min(count, available)
    offsets = [i * available // count * size for i in range(count)]
    return [torch.tensor([start + ids[offset : offset + size].tolist()]) for offset in offsets]


def _start(tokenizer: Any) -> list[int]:
    """The token that this tokenizer puts before each text, if any. Models that have one do badly without it."""
    first = tokenizer("a")["input_ids"][:1]
    return first if first == [tokenizer.bos_token_id] else []


def _prompts(tokenizer: Any) -> list[list[int]]:
    """The tokens that start the samples. If the model has a chat template, every sixth start is a user's question."""
    prompts = [_start(tokenizer) + tokenizer(text, add_special_tokens=False)["input_ids"] for text in _OPENINGS]
    for number, question in enumerate(_QUESTIONS if tokenizer.chat_template else ()):
        messages = [{"role": "user", "content": question}]
        # A template is the model's own code. It may raise for want of a system message, say, or write nothing.
        with contextlib.suppress(Exception):
            if ids := tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False):
                prompts.insert(6 * number + 2, ids)
    return prompts


def _random_prompts(model: Any, count: int, generator: torch.Generator) -> list[list[int]]:
    size, first = vocabulary(model) or 1, model.generation_config.bos_token_id
    start = [first] if first is not None and 0 <= first < size else []
    return [[*start, token] for token in torch.randint(size, (count,), generator=generator).tolist()]


def _rows_at_once(model: Any, length: int, tokens: int) -> int:
    """How many samples fit the KV cache, so that sampling needs no more memory for a deeper model."""
    with torch.no_grad():
        output = model(torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=True)
    layers = [vars(layer).values() for cache in output.values() for layer in getattr(cache, "layers", ())]
    per_token = sum(part.nbytes for parts in layers for part in parts if isinstance(part, Tensor))
    limit = min(_CACHE_BYTES, max(_LEAST_CACHE_BYTES, tokens * _CACHE_BYTES_A_TOKEN))
    return min(_MOST_ROWS, max(_FEWEST_ROWS, limit // max(1, per_token * length)))


def sample(model: Any, tokenizer: Any, tokens: int, seed: int = 0, length: int = SAMPLE_LENGTH) -> list[Tensor]:
    """About `tokens` tokens of varied text that a causal language model writes itself, as batches of ids.

    If `tokenizer` is None, each sample starts from a random token.
    """
    length, generator, samples = window_length(model, length), torch.Generator().manual_seed(seed), []
    count = max(1, tokens // length)
    prompts = _random_prompts(model, count, generator) if tokenizer is None else _prompts(tokenizer)
    # A batch writes until its shortest prompt is a whole sample, and its longest must then still fit the context.
    longest = min(length // 2, min(map(len, prompts)) + window_length(model, 2 * length) - length)
    rows = [torch.tensor(prompts[i % len(prompts)][:longest]) for i in range(count)]
    check_ids(torch.cat(rows), model, tokenizer, "the text that starts the samples")

    def draw(ids: Tensor, scores: Tensor) -> Tensor:
        """Scores whose first maximum is a sampled token. torch.multinomial takes as long as a small model does."""
        progress.update(len(ids))
        totals = scores.softmax(-1).cumsum_(-1)
        return totals.gt_(torch.rand(len(ids), 1, generator=generator).to(ids.device) * totals[:, -1:])

    # The model's own settings would narrow the text, and a sample that ended early would be padding from there on.
    settings = GenerationConfig(eos_token_id=model.generation_config.eos_token_id, pad_token_id=0, use_cache=True)
    with evaluating(model), overriding(model, "generation_config", settings):
        count = -(-len(rows) // _rows_at_once(model, length, tokens))
        rows.sort(key=len)  # Prompts of like lengths need little padding.
        parts = [rows[i * len(rows) // count : (i + 1) * len(rows) // count] for i in range(count)]
        total = sum(len(part) * (length - len(part[0])) for part in parts)
        with tqdm(total=total, desc="Writing text", unit="token", disable=None) as progress:
            for part in parts:
                padded = pad_sequence(part, batch_first=True, padding_value=-1, padding_side="left").to(model.device)
                settings.min_new_tokens = settings.max_new_tokens = length - len(part[0])
                written = model.generate(padded.clamp(min=0), attention_mask=padded >= 0, logits_processor=[draw])
                samples += [
                    row[padded.shape[1] - len(prompt) :][:length] for row, prompt in zip(written, part, strict=True)
                ]
    shuffled = torch.stack(samples).cpu()[torch.randperm(len(samples), generator=generator)]
    return list(shuffled.split(max(1, WINDOW // length)))
