"""The encoder of Mimi (Défossez et al. 2024), which hears a recording as one stream."""
