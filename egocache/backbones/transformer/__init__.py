"""The layers that every tower and language model is built from."""
