"""The operations that take a table's lock, and the making of the segments that they work on."""
