"""What each fusion reads of a recording. Only `labels` looks at who spoke."""
