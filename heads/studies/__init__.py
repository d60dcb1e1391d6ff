"""Runs a grid of runs from one recipe: recipe -> caches -> runs -> report."""
