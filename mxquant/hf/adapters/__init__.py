"""PEFT's adapters on packed weights. `layers` joins PEFT, `rounding` adds an update to a weight, and `cost` reports.

PEFT takes an MXTensor for one of torchao's. Its layers for those train well, but their merge forgets the old bytes,
ignores DoRA and knows only nn.Linear. Nothing imports `layers` until PEFT wraps a packed weight.
"""
