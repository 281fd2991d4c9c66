"""What other libraries need of an MXTensor: FSDP2, DDP, torch's checkpoints, TorchScript, accelerate and diffusers."""
