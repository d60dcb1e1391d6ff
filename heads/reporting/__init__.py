"""Runs as people read them: tables, figures and the page."""
