"""The subcommands of `heads`. They only parse and print, and import heavy modules late so that `--help` is quick."""
