"""`hf.load` and `hf.save`, and the plugin that transformers calls while it loads or saves a packed model."""
