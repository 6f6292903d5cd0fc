"""Reverb's client, writers, patterns and datasets. Users import them from Reverb's paths."""
