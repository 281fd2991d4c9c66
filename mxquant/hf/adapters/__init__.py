"""PEFT's adapters on packed weights. `layers` has our PEFT layers, `rounding` the merge, and `cost` its warning.

PEFT takes an MXTensor for one of torchao's. Its layers for those train well, but their merge casts every value again,
ignores DoRA and knows only nn.Linear. Nothing imports `layers` until PEFT wraps a packed weight.
"""
