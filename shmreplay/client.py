"""Reverb's path to `shmreplay.reverb.client`."""

from shmreplay.reverb.client import Client, Writer

__all__ = ["Client", "Writer"]
