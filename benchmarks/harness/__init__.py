"""Timing, settings and reports."""
