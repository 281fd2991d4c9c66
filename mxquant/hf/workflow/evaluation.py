"""What `mxquant eval` measures: a quantized language model against its dense source."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from mxquant.accuracy.compare import compare
from mxquant.accuracy.report import Report
from mxquant.hf.models.loading import load
from mxquant.hf.workflow import encoders
from mxquant.hf.workflow.format_options import FormatOptions
from mxquant.hf.workflow.quantizing import Calibration, QuantizationSummary, run
from mxquant.hf.workflow.source import SourceModel
from mxquant.hf.workflow.text import read_text
from mxquant.hf.workflow.tokens import vocabulary


class Evaluation(NamedTuple):
    report: Report
    tokens: int  # how many were scored
    text: str  # where they came from
    summary: QuantizationSummary | None  # of the copy that was quantized, if one was


def evaluate(
    source: SourceModel,
    quantized: str | None,
    tokens: int,
    *,
    text: str | os.PathLike[str] | None = None,
    gptq: bool | None = None,
    distill: bool = False,
    calibration_tokens: int | None = None,
    **format_options: Any,
) -> Evaluation:
    """Score the checkpoint `quantized` on about `tokens` tokens; or without it, a copy made as by `hf.quantize`.

    If that copy is calibrated, it gets the first half of `text`, and the second half is scored.
    """
    options = FormatOptions(**format_options)
    calibration = Calibration.checked(options, gptq, distill, calibration_tokens, text is not None)
    first, scored = None, None if text is None else read_text(text, (calibration.tokens or 0) + tokens)
    if scored is not None and not quantized and calibration.needs_text(options):
        first, scored = scored.halves()
    dense, summary = source.dense, None
    if quantized and not SourceModel(quantized).checkpoint.is_packed:
        raise ValueError(f"{quantized} is not quantized; `mxquant quantize` writes a folder that is")
    batches = source.batches(scored, tokens, scored=True)
    if quantized:
        model = load(quantized, dtype=source.dtype, trust_remote_code=source.trust_remote_code).to(source.device)
        if (size := vocabulary(model)) != (wanted := vocabulary(dense)):
            raise ValueError(
                f"{quantized} was not made from {source.name}: their vocabularies have {size} and {wanted} tokens"
            )
    else:
        model = run(source, options, calibration, first)
        summary = model.quantization_summary
    # The backward pass that finds the layers' shares needs memory for each token of a batch.
    rows = [row for batch in batches for row in _rows(batch)]
    count = sum(row["input_ids"].numel() for row in rows)
    origin = "the built-in text" if encoders.applies(dense) else "text that the model wrote"
    return Evaluation(compare(dense, model, rows), count, scored.name if scored else origin, summary)


def _rows(batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for i in range(len(batch["input_ids"])):
        yield {name: value[i : i + 1] if isinstance(value, Tensor) else value for name, value in batch.items()}
