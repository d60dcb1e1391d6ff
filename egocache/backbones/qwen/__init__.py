"""The Qwen2.5-Omni Thinker, as short layers of our own that load the checkpoint by key name."""
