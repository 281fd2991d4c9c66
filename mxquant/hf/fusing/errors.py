"""The error by which the parts of `fuse_` decline a model or a call."""


class Unfusable(Exception):
    """The kernels do not reproduce this model or this call. The message says why."""
