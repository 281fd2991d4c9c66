"""What other libraries need of an MXTensor: FSDP2, DDP and torch's checkpoints; accelerate and diffusers."""
