"""The other buffers, each at its fastest."""
