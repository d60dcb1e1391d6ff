"""From a folder of recordings to a manifest, with label and box files."""
