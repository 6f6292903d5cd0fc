"""Filling a batch up to a budget of tokens.

Claim items one by one, and put back the one that is too many.
"""

import contextlib

from shmreplay import Server, Spec, Table, TableFinishedError


@contextlib.contextmanager
def claim_tokens(queue, budget):
    """Gives rows of at most `budget` tokens in all, or one longer row. At the end it gives none."""
    rows = []
    with contextlib.ExitStack() as claims:
        with contextlib.suppress(TableFinishedError):
            while True:
                claim = claims.enter_context(queue.claim(1))
                if rows and sum(map(len, rows)) + len(claim.data[0]) > budget:
                    claim.abandon()  # it keeps its place at the head of the queue
                    break
                rows.append(claim.data[0])
        yield rows


# The queue needs room for the most rows that a batch can have, and one more.
with Server([Table.queue("rows", 100, signature=Spec((None,), "int32"))]) as server:
    queue = server.attach("rows")
    queue.extend([[7] * length for length in (300, 500, 400, 100, 900)])
    queue.finish()
    sizes = []
    while len(queue):
        with claim_tokens(queue, 1000) as rows:
            sizes.append(sum(map(len, rows)))
    assert sizes == [800, 500, 900]
