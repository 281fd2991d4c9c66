"""From a checkpoint's name to a quantized model: choosing formats, writing calibration text, and calibrating.

`quantize` is public as `hf.quantize`. The other names here are what the command line needs beside it.
"""

from mxquant.hf.workflow.defaults import config_for_generating
from mxquant.hf.workflow.evaluation import evaluate
from mxquant.hf.workflow.format_options import FormatOptions
from mxquant.hf.workflow.quantizing import Calibration, quantize
from mxquant.hf.workflow.source import SourceModel
from mxquant.hf.workflow.tokens import check_ids

__all__ = ["Calibration", "FormatOptions", "SourceModel", "check_ids", "config_for_generating", "evaluate", "quantize"]
