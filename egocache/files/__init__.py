"""How both packages write, lock, hash and check files."""
