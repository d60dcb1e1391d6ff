"""The longer commands of `egocache`, and the options that all share. They only parse and print."""
