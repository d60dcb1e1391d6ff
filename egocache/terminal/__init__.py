"""How both packages take commands, word their messages, and print."""
