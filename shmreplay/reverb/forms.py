"""What the core keeps with each item so that Reverb's calls can give it the right time axis."""

WHOLE = 0
"""No leaf has a time axis: the item came from the handle, or from squeezed columns."""
ONE_STEP = 1
"""Stored as WHOLE is, and shown with a time axis of 1: it came from `Client.insert` or `Writer`."""
FOREIGN = 2
"""It does not fit the table's signature. Its blob describes the pair (its own form, the item)."""
STEPS = 3
"""The first axis of every leaf is time."""
MIXED = 4
"""Only some leaves have a time axis."""
