"""Reverb's path to its client and its older writer."""

from shmreplay.reverb.client import Client
from shmreplay.reverb.writer import Writer

__all__ = ["Client", "Writer"]
