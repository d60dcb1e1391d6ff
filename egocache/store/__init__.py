"""The cache on disk. `format` says what it is; `writer` and `reader` keep to that."""
