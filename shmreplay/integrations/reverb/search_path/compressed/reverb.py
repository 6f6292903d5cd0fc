"""What `import reverb` finds after `install(compress=True)`. It gives way to the real module."""

from shmreplay.integrations.reverb import modules

modules.register(compress=True)
