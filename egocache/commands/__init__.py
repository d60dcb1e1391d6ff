"""The commands of `egocache`, and the options that they share. They only parse and print."""
