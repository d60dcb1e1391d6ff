"""The subcommands. They parse and print; the work is elsewhere."""
