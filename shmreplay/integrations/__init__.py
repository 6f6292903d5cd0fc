"""Bridges to other libraries. Each is an optional extra, and none is imported here."""
