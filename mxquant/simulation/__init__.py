"""Studying formats on dense tensors: `rounding` rounds one tensor, and `scope` every product of a model."""

from mxquant.custom_format import CustomFormat
from mxquant.simulation.rounding import fake_quantize
from mxquant.simulation.scope import simulate

__all__ = ["CustomFormat", "fake_quantize", "simulate"]
