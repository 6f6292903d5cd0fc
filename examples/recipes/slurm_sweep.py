"""A job of a SLURM sweep.

Jobs that share a node must not find each other's tables. Set `SHMREPLAY_SERVER` to a name of the
job's own: its server takes that name, and `attach("replay")` looks nowhere else. Keep each job on
one node, and count its tables in `--mem`, since shared memory is charged to the job.

    #!/bin/bash
    #SBATCH --array=0-3 --nodes=1 --cpus-per-task=8 --mem=32G --requeue
    export SHMREPLAY_SERVER=sweep-$SLURM_ARRAY_JOB_ID-$SLURM_ARRAY_TASK_ID
    srun python train.py

A requeued job keeps its name, so it finds its checkpoints on the shared file system. With
`resume=True`, it instead adopts the tables that a killed run left on the same node. Those hold
their memory until then, or until `shmreplay clean` runs there.
"""

import os

from shmreplay import Server, Spec, Table, attach, checkpointers, selectors

run = os.environ.setdefault("SHMREPLAY_SERVER", f"trial-{os.getpid()}")
exponent = [0.0, 0.4, 0.6, 0.9][int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))]
table = Table(
    "replay", sampler=selectors.Prioritized(exponent), max_size=100_000, signature=Spec((), "int64")
)
checkpointer = checkpointers.DefaultCheckpointer(f"checkpoints/{run}", every=600)

with Server([table], checkpointer=checkpointer, resume=True) as server:
    replay = attach("replay")
    print("restored from", server.restored_from, "with", len(replay), "items")
    for step in range(replay.info.num_inserted, 1000):
        replay.insert(step)
