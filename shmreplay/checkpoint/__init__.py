"""Tables on disk, in the format that docs/checkpoint-format.md describes."""

from shmreplay.checkpoint.loading import load, load_all
from shmreplay.checkpoint.reading import Checkpoint, read_checkpoint
from shmreplay.checkpoint.saved_table import SavedTable
from shmreplay.checkpoint.saving import save

__all__ = ["Checkpoint", "SavedTable", "load", "load_all", "read_checkpoint", "save"]
