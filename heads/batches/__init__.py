"""Turns a cache's arrays into a head's inputs: corpus -> readers -> loading -> feed."""
