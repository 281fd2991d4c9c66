"""Checkpoints on disk and on the Hub: finding and opening one, the files beside its weights, and replacing it whole."""
