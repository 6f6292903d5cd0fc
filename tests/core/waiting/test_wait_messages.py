"""What a call that waits in vain says of the cause."""

import contextlib

import numpy as np
import pytest
from core_support import forked, in_thread
from support import NUMBER, make_table, wait_until

from shmreplay import DeadlineExceededError, Table, TableFinishedError, Windows, mix

DRAWS = {
    "sample": lambda table, timeout: table.sample(1, timeout=timeout),
    "batches": lambda table, timeout: next(table.batches(1, timeout=timeout), None),
    "prefetch": lambda table, timeout: next(table.batches(1, prefetch=1, timeout=timeout), None),
    "mix": lambda table, timeout: mix({table: 1}).sample(1, timeout=timeout),
    "out": lambda table, timeout: table.sample(1, out=np.zeros(1, int), timeout=timeout),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_a_timeout_counts_the_inserts_that_expired(open_table, draw):
    table = open_table(version="")
    table.extend([1, 2])
    table.expire(5)
    table.insert(3)
    with pytest.raises(DeadlineExceededError, match="1 more item needed; 3 items of 3 expired"):
        DRAWS[draw](table, 0)


def test_a_timeout_counts_the_episodes_that_were_shorter_than_a_window(local_table, tmp_path):
    table = local_table(items=Windows(3))
    with table.stream(2) as stream:
        stream.extend(np.zeros((3, 2), int), ends=[[False, True], [False, False], [True, False]])
        stream.end_episode()
        stream.end_episode()  # which has no episode to end
    table.delete(table.keys())
    table.save(tmp_path)
    table.reset()
    with pytest.raises(DeadlineExceededError, match=r"1 more item needed$"):
        table.sample(1, timeout=0)
    table.load(tmp_path)
    with pytest.raises(DeadlineExceededError, match=r"2 episodes made no item.*pad=True"):
        table.sample(1, timeout=0)


@pytest.mark.slow
def test_a_long_wait_that_no_other_process_could_end_is_logged_once(serve, caplog):
    tables = [make_table(name) for name in (*DRAWS, "timed", "shared")]
    tables += [make_table("inferred", "infer"), Table.queue("full", 1, signature=NUMBER)]
    server = serve(*tables)
    handles = {table.name: server.attach(table.name) for table in tables}
    handles["full"].insert(0)

    def logged():
        return sorted(record.getMessage().split("'")[1] for record in caplog.records)

    with forked(handles["shared"].sample, 1):
        wait_until(handles["shared"]._attached().core.waiters)
        calls = [
            in_thread(DRAWS["sample"], handles["shared"], None),
            *(in_thread(draw, handles[name], None) for name, draw in DRAWS.items()),
            in_thread(DRAWS["sample"], handles["sample"], None),
            in_thread(DRAWS["out"], handles["inferred"], None),
            in_thread(handles["full"].insert, 1),
        ]
        with pytest.raises(DeadlineExceededError):
            handles["timed"].sample(1, timeout=11)
        expected = sorted([*DRAWS, "inferred", "full"])
        wait_until(lambda: len(logged()) >= len(expected))
        for handle in handles.values():
            handle.finish()
        for call in calls:
            with contextlib.suppress(TableFinishedError):
                call.result()
    assert logged() == expected
    assert "insert into table 'full', which no other process uses: 1 more sample" in caplog.text
    assert "sample from table 'inferred', which no other process uses: 1 more item" in caplog.text
