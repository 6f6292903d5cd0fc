"""A table as one process sees it: its configuration, its segments and the format of its items."""
