"""From settings to a loaded model, and from decoded blocks to rows."""
