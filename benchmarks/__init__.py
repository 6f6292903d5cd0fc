"""Run each module from the repository's root: `python -m benchmarks.FOLDER.NAME`."""
