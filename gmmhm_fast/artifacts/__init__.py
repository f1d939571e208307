"""A run on disk: its directory and lock, checkpoint, model file, evidence and fingerprint."""
