"""A checkpoint's files, keys and adapters."""
