"""Runs programs and libraries that import `reverb`, such as Acme and TF-Agents, on shmreplay.

Call `install()` before they are imported. It needs the `reverb` extra, which is TensorFlow.
"""

from shmreplay.integrations.reverb.installing import install

__all__ = ["install"]
