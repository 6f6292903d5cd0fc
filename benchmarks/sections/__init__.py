"""A module for each name that `--only` takes."""
