"""A run on unlabelled media: a whole file, or as it arrives."""
