"""The same number of batches for every rank.

In data-parallel training, every rank must take the same number of steps, or the others wait for
ever in their next all-reduce. Ranks that each iterate over one queue get different numbers of
batches. So let every rank claim a batch, and then agree whether all of them got a whole one.

- The queue needs room for a batch of every rank, since claimed items keep theirs.
- The timeout matters. On a finished table, a `claim` waits for the claims that other ranks hold,
  while those ranks wait for its vote.
- What is left over stays in the queue, and so in its checkpoints.
- From a table that is never drained, such as a replay buffer, simply have every rank take a fixed
  number of batches.
"""

import multiprocessing

from shmreplay import Server, Spec, Table, TableFinishedError

RANKS, BATCH = 3, 4


def claim_batch(queue):
    """Returns a claim, or None once the queue is finished and has nothing free."""
    while True:
        was_finished = queue.info.finished
        try:
            return queue.claim(BATCH, timeout=0.1)
        except (TimeoutError, TableFinishedError):
            if was_finished:
                return None


def train(rank, queue, barrier, votes, steps):
    def all_agree(vote):
        """Stands in for torch.distributed.all_reduce with ReduceOp.MIN."""
        votes[rank] = vote
        barrier.wait()
        agreed = all(votes)
        barrier.wait()
        return agreed

    while True:
        claim = claim_batch(queue)
        if not all_agree(claim is not None and len(claim.data) == BATCH):
            return  # dropping the claim puts its items back
        with claim:
            steps[rank] += 1  # a step of training, with its all-reduce


if __name__ == "__main__":
    with Server([Table.queue("queue", 2 * RANKS * BATCH, signature=Spec((), "int64"))]) as server:
        queue = server.attach("queue")
        votes, steps = multiprocessing.Array("i", RANKS), multiprocessing.Array("i", RANKS)
        shared = (queue, multiprocessing.Barrier(RANKS), votes, steps)
        ranks = [multiprocessing.Process(target=train, args=(n, *shared)) for n in range(RANKS)]
        for process in ranks:
            process.start()
        queue.extend(range(103))
        queue.finish()
        for process in ranks:
            process.join()
        assert (list(steps), queue.info.num_consumed, len(queue)) == ([8, 8, 8], 96, 7)
