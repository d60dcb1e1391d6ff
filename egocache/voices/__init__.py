"""Who is speaking now, the wearer or anyone else, from the sound so far. None of it needs PyTorch."""
