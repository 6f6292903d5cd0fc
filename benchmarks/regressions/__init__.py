"""This checkout against an earlier revision."""
