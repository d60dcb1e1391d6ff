"""Names and damages the sample cache's files."""

FIRST = "session-01_00-00-000"


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)
