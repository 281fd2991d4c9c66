"""A decoder as a program of ops for the CPU kernels. This package knows tensors and kernels, and no models.

`builder` writes a program, and `program` runs it. `sampling` chooses tokens from its logits, and `lookup` drafts them.
`pages` puts the memory that it reads on huge pages.
"""

from mxquant.engine.builder import Builder, Matrix
from mxquant.engine.program import Buffer, Program, Runner, Unfusable, cpu_kernels

__all__ = ["Buffer", "Builder", "Matrix", "Program", "Runner", "Unfusable", "cpu_kernels"]
