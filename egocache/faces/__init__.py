"""Faces, found and tracked online: detector, then motion and tracks, joined in tracker and run on files in offline."""
