"""From speech intervals to targets and events."""
