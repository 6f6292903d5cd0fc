"""Working on queues from asyncio tasks.

A call that waits would block the event loop. So call with `timeout=0`, and sleep between tries.
Such an `insert`, `sample` or `claim` happens whole or not at all, and a task can be cancelled only
while it sleeps. Take work with `claim`: if the task is cancelled halfway, the work goes back into
the queue.

- Do not wait through `asyncio.to_thread(queue.sample, n)`. Cancelling the task does not stop the
  thread, which takes the next batch and drops it. A cancelled `insert` would likewise still go in.
- With `timeout=0`, `extend` may store a part of its items. The error's `keys` say how many.
- A call that only tries holds no place in line, so callers that wait are served first.
- A table counts the claims of all the tasks of one event loop as one caller's. Give the queue room
  for them all, or a further `claim` is a `ValueError`. After `finish()`, a task gets
  `TableFinishedError` although another task still has a claim. If that one may be cancelled, check
  `len(queue)` at the end.
"""

import asyncio

from shmreplay import DeadlineExceededError, Server, Spec, Table, TableFinishedError


async def when_ready(call, *arguments):
    while True:
        try:
            return call(*arguments, timeout=0)
        except DeadlineExceededError:
            await asyncio.sleep(0.005)


async def answer(prompts, answers):
    while True:
        try:
            claim = await when_ready(prompts.claim, 1)
        except TableFinishedError:
            return
        with claim:
            await asyncio.sleep(0.01)  # a request to the inference server
            await when_ready(answers.insert, claim.data[0] ** 2)


async def main(prompts, answers):
    prompts.extend(range(20))
    prompts.finish()
    workers = [asyncio.create_task(answer(prompts, answers)) for _ in range(4)]
    await asyncio.sleep(0.005)
    workers[0].cancel()  # in the middle of its first request
    await asyncio.wait(workers)


queue = Table.queue("prompts", 100, signature=Spec((), "int64"))
with Server([queue, queue.replace("answers")]) as server:
    prompts, answers = server.attach("prompts"), server.attach("answers")
    asyncio.run(main(prompts, answers))
    assert sorted(answers.sample(20, timeout=0).data) == [number**2 for number in range(20)]
