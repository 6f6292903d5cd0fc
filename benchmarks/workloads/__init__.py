"""What is stored, and the calls that are timed on our own tables."""
