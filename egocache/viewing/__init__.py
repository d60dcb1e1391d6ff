"""A film or a still of what a cache's model got at each cutoff."""
