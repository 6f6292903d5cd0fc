"""Drawing batches from all the shards.

A *round* is one call to each shard. Its split rests on what the shards last told, which may be out
of date, so an item's probability is never worked out from masses. It is the share of the round that
its shard was given, times the probability with which that shard drew it.
"""

from __future__ import annotations

import time

import numpy as np

from shmreplay import _core
from shmreplay.common.arguments import Deadline
from shmreplay.data.field_updates import FieldUpdate
from shmreplay.data.formats import Format
from shmreplay.data.values import Array
from shmreplay.errors import DeadlineExceededError, ServerStoppedError, TableFinishedError
from shmreplay.handle.sources import PartialBatch, Revocable, TableSource, WhileWaiting, rows_of
from shmreplay.integrations.ray.held_items import Held, Prefetched, Store
from shmreplay.integrations.ray.links import Call, Link, Links, Pauses, collect
from shmreplay.integrations.ray.remote_writer import catch_up
from shmreplay.integrations.ray.shard_reads import ShardReads
from shmreplay.integrations.ray.split import expected_counts, rounded_counts
from shmreplay.replay_sample import ReplaySample, SampleInfo


class ClusterSource(TableSource):
    """Asks each shard for up to `at_once` batches, since a call costs more than a batch."""

    def __init__(
        self,
        links: Links,
        reads: ShardReads,
        store: Store,
        random: np.random.Generator,
        at_once: int = 1,
    ) -> None:
        self._links, self._reads, self._store, self._random = links, reads, store, random
        self.config = links.config
        # A part of a larger round would not be stratified.
        self._at_once = 1 if self.config.sampler.stratified else at_once
        self._at_random = self.config.sampler.traits.draws == "independently"

    @property
    def format(self) -> Format:
        return self._reads.shown

    def draw(
        self,
        size: int,
        deadline: Deadline,
        while_waiting: WhileWaiting,
        or_rest: bool = False,
        claims: list[Revocable] | None = None,
    ) -> ReplaySample:
        catch_up(self._links)
        batch = self._await_batch(size, Pauses(deadline.left(), while_waiting), or_rest)
        if batch is None:
            raise self.timed_out(size, deadline.timeout)
        if claims is not None and self.config.max_times_sampled:
            claims.append(Prefetched(self._store, self._reads.request, batch))
        return self._reads.show(batch)

    def draw_piece(
        self, most: int, deadline: Deadline, while_waiting: WhileWaiting
    ) -> ReplaySample:
        return self.draw(most, deadline, while_waiting, or_rest=True)

    def _await_batch(self, size: int, pauses: Pauses, or_rest: bool) -> ReplaySample | None:
        began, since = time.monotonic(), None
        while True:
            with self._store.lock:
                held = self._store.of(self._reads.request)
                self._keep_late_answers(held)
                if held.items:
                    if self.config.max_times_sampled:  # This handle may be new, and know nothing.
                        self._links.current()
                    held.drop_stale(self._links, self._reads)
                before = held.items.count
                if before < size:
                    links = self._drawable(held, since, began)
                    self._advance(held, links, size, or_rest)
                    if before:  # The shards' answers may have told of a reset.
                        held.drop_stale(self._links, self._reads)
                if held.items.count >= size:
                    return self._take(held, size)
                # Only news from after this call began can show that there is nothing to be had.
                stuck = held.items.count == before and since is not None
                has_ended = self._is_finished(held, links) and not _awaits_claims(links)
                if stuck and has_ended and _credit(links) < (1 if or_rest else size - before):
                    if or_rest and before:
                        return self._take(held, before)
                    raise TableFinishedError(
                        f"table {self.config.name!r} is finished, with {before + _credit(links)} "
                        f"samples left for a batch of {size}"
                    )
            pauses.while_waiting()
            if stuck and not pauses.sleep():
                return None
            since = time.monotonic() if stuck else began

    def timed_out(self, size: int, timeout: float | None) -> DeadlineExceededError:
        links = [link for link in self._links.all if link.fault is None]
        kept = self._store.by_view.get(self._reads.request, Held()).items.count
        return DeadlineExceededError(
            f"timed out after {timeout:g} s waiting for a batch of {size} from table "
            f"{self.config.name!r}: its shards hold {sum(link.status.size for link in links)} "
            f"items, their rate limiters allow {_credit(links)} samples, and {kept} are kept for "
            f"the next call{self._links.describe_losses()}"
        )

    def _drawable(self, held: Held, since: float | None, began: float) -> list[Link]:
        """Returns the shards to draw from.

        No weight could make up for a shard left out, so an old status never leaves one out. A shard
        that owes an answer is asked for no more, which keeps a queue in order.
        """
        owing = [call.link.number for call in held.unanswered]
        links = [link for link in self._links.current(since, began) if link.number not in owing]
        if any(link.status.largest_batch == 0 for link in links):
            raise ValueError(
                f"table {self.config.name!r} can never be sampled: its min_size_to_sample is "
                "above its max_size, and both apply to each shard"
            )
        return links

    def _is_finished(self, held: Held, links: list[Link]) -> bool:
        """A lost shard may come back with items, so it counts unless it is known to have none."""
        known = [link for link in self._links.all if link in links or not link.is_gone]
        return (
            bool(known)
            and not held.unanswered
            and all(link.status.finished for link in known)
            and not any(it.status.size + it.status.claimed for it in known if it not in links)
        )

    def _advance(self, held: Held, links: list[Link], size: int, or_rest: bool) -> None:
        """Draws a round, if the limiters allow whole batches or pieces are needed."""
        count, credit = held.items.count, _credit(links)
        if whole := min((count + credit) // size, self._at_once, _core.MAX_BATCH // size):
            self._round(held, links, whole * size - count)
        elif credit and self._is_finished(held, links):
            if or_rest or _awaits_claims(links):  # only an emptied shard tells whose claims it has
                self._round(held, links, credit)
        elif credit and self._needs_pieces(links, size - count):
            self._round(held, links, credit)

    def _needs_pieces(self, links: list[Link], missing: int) -> bool:
        """Whether waiting for all that is missing could hold up writers, or never end."""
        return self.config.max_times_sampled > 1 or any(
            link.status.credit and (missing > link.status.largest_batch or not link.status.room)
            for link in links
        )

    def _round(self, held: Held, links: list[Link], count: int) -> None:
        links = [link for link in links if link.status.credit]
        sizes, masses, credits, *_ = zip(*(link.status for link in links), strict=True)
        expected = expected_counts(count, masses, sizes, credits)
        offset, *seeds = self._random.random(1 + len(links)).tolist()
        owed = len(held.unanswered)
        for link, part, seed in zip(links, rounded_counts(expected, offset), seeds, strict=True):
            # Noted before the wait, so that an interrupt loses nothing.
            held.unanswered.append(self._reads.ask(link, "give", part, int(seed * 2**53)))
        calls = held.unanswered[owed:]
        self._links.await_answers(calls)
        self._keep(held, [pair for pair in zip(calls, expected, strict=True) if pair[0].done])

    def _keep_late_answers(self, held: Held) -> None:
        """Keeps the answers that have come since their round, each as a round of its own."""
        collect(held.unanswered, 0)
        for call in [call for call in held.unanswered if call.done]:
            held.checked_for = None
            self._keep(held, [(call, 1.0)])

    def _keep(self, held: Held, answers: list[tuple[Call, float]]) -> None:
        """Keeps the items of a round, given each call with the count that was expected of it.

        A shard that turns out to be lost, or to allow less, gives that much on average however its
        count was rounded. The shares of the others grow by what it did not give.
        """
        total_share, total_size = 0.0, 0
        drawn = []
        for call, expected in answers:
            if not isinstance(call.result, tuple) or not call.result[0]:
                continue
            allowed, columns = call.result
            share, size = min(expected, allowed), call.link.status.size
            if columns:
                piece = self._reads.decode(call, columns)
                size = int(piece.info.table_size[0])
                drawn.append((piece, share, size))
            total_share += share
            total_size += size
        answered = [call for call, _ in answers]
        held.unanswered = [call for call in held.unanswered if call not in answered]
        for (info, data), share, size in drawn:
            factor = share / total_share if self._at_random else 1.0
            key, probability, table_size, *rest = info
            info = SampleInfo(key, probability * factor, table_size + (total_size - size), *rest)
            held.items.add(ReplaySample(info, data))
        for call in answered:
            call.value()

    def _take(self, held: Held, size: int) -> ReplaySample:
        reads, items, taken = self._reads, held.items, PartialBatch()
        if self._at_random and len(items.pieces) > 1:  # so that any part is a fair sample too
            joined, items = items.joined(reads.concatenate), PartialBatch()
            items.add(rows_of(joined, self._random.permutation(held.items.count), reads))
        rest = items.split(size, reads, taken)
        batch = taken.joined(reads.concatenate) if len(taken.pieces) > 1 else taken.pieces[0]
        held.items = rest
        return batch

    def update_priorities(self, keys: Array, priorities: Array, timeout: float | None) -> int:
        catch_up(self._links)
        known = self._links.are_keys(keys)
        return self.set_priorities(keys[known], priorities[known], timeout, wait=True)

    def set_priorities(
        self, keys: Array, priorities: Array, timeout: float | None, wait: bool
    ) -> int:
        """The arrays travel as bytes, which pickle several times faster."""
        owners = self._links.owners(keys)
        parts = [(link, (keys[own].tobytes(), priorities[own].tobytes())) for link, own in owners]
        return self._links.change("set_priorities", parts, timeout, wait)

    def _shares(self, keys: Array) -> list[tuple[Link, Array]]:
        """Divides those numbers that could be keys, since a mix tries keys out."""
        catch_up(self._links)
        keys = keys[self._links.are_keys(keys)]
        return [(link, keys[own]) for link, own in self._links.owners(keys)]

    def delete(self, keys: Array, timeout: float | None) -> int:
        return self._links.change("delete", self._shares(keys), timeout)

    def live_keys(self, keys: Array, timeout: float | None) -> Array:
        answers = self._links.ask_each("live_keys", self._shares(keys), timeout)
        return np.concatenate([keys[:0], *answers])

    def get(self, keys: Array, timeout: float | None) -> list[ReplaySample]:
        links, reads = self._links, self._reads
        # Even an empty batch takes its form from a shard.
        for shares in (self._shares(keys), [(link, keys[:0]) for link in links.all]):
            calls = [reads.ask(it, "read", len(own), own) for it, own in shares if it.fault is None]
            links.await_answers(calls, timeout)
            if pieces := [reads.decode(it, it.result) for it in calls if it.value() is not None]:
                return [reads.show(piece) for piece in pieces]
        raise ServerStoppedError(f"no shard answers{links.describe_losses()}")

    def update_fields(self, update: FieldUpdate, timeout: float | None) -> int:
        catch_up(self._links)
        parts = [(link, update.part(own)) for link, own in self._links.owners(update.keys)]
        return self._links.change("update_fields", parts, timeout)


def _credit(links: list[Link]) -> int:
    return sum(link.status.credit for link in links)


def _awaits_claims(links: list[Link]) -> bool:
    return any(link.status.awaits_claims for link in links)
