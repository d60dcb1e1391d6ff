"""A whole extraction: its workers, their batches, and resuming."""
