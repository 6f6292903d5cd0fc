"""What a shard sends of a table that compresses. These need no cluster."""

import pickle
import types

import numpy as np
import pytest
from support import NUMBER, make_table

from shmreplay import At, Episodes, Jpeg, Later, Ragged, Spec, Transitions, Windows
from shmreplay.data import nests

pytest.importorskip("ray")  # after conftest.py has kept it to the loopback address

from shmreplay.integrations.ray.shard_reads import ShardReads
from shmreplay.integrations.ray.shard_table import ShardTable

STEPS = 400
FRAME = Spec((32, 40), "uint8")
STEP = {"a": FRAME, "b": Spec((700,), "float32"), "n": NUMBER}
VARYING = {"tokens": Spec((None,), "int32"), "words": Spec((2,), str), "any": Spec((), object)}


def steps():
    """Noise that changes a little at each step, and so shrinks only with a dictionary."""
    random = np.random.default_rng(0)
    a = np.tile(random.integers(256, size=FRAME.shape, dtype="uint8"), (STEPS, 1, 1))
    b = np.tile(random.random(700, "float32"), (STEPS, 1))
    n = np.arange(STEPS)
    a[:, 0, 0], a[:, 5, 7], b[:, 3] = n % 256, n // 256, n
    return {
        "a": a,
        "b": b,
        "n": n,
        "first": [np.zeros((i % 3, 2), "int8") for i in n],
        "tokens": [np.full(300 + i, i, "int32") for i in n],
        "words": [[f"é{i}" * 300, ""] for i in n],
        "any": [{int(i)} for i in n],
    }


def filled(serve, signature, items=None, compress=True):
    table = make_table("replay", signature, items=items, max_size=STEPS, compress=compress)
    replay, data, ends = serve(table).attach("replay"), steps(), np.arange(STEPS) % 7 == 6
    if signature is None:
        replay.extend([{"a": frame, "n": n} for n, frame in enumerate(data["a"])])
    elif items is None:
        replay.extend({field: data[field] for field in signature})
    elif isinstance(items, Transitions):
        frames = data["a"]
        if items.stack_axis is not None:
            frames = np.stack(
                [np.roll(frames, back, 0) for back in (2, 1, 0)], items.stack_axis + 1
            )
        with replay.stream() as stream:
            rows = (frames[:-1], data["b"][:-1], data["n"][:-1], frames[1:])
            stream.extend(*rows, ends[:-1], np.zeros(STEPS - 1, bool))
    else:
        with replay.stream() as stream:
            stream.extend({field: data[field] for field in signature}, ends=ends)
    return replay


class Reader:
    """Stands in for a link, with pickles for the network."""

    def __init__(self, view, *, is_remote=True):
        attachment = view._attached()
        self.attachment = None if is_remote else attachment
        self.shard, self.dictionaries, self.most_dictionary_bytes = ShardTable(attachment), {}, 1e9
        self.reads = ShardReads(attachment.config, attachment.format, view._view)

    def start(self, operation, *arguments, reply_bytes):
        reply = pickle.dumps(getattr(self.shard, operation)(*arguments), 5)
        self.received = len(reply)
        return types.SimpleNamespace(link=self, result=pickle.loads(reply), reply_bytes=0, era=0)

    def sample(self, count):
        call = self.reads.ask(self, "give", count, 1)
        return self.reads.show(self.reads.decode(call, call.result[1]))

    def get_none(self):
        call = self.reads.ask(self, "read", 0, np.empty(0, np.int64))
        return self.reads.show(self.reads.decode(call, call.result))


def described(nest):
    def describe(_, leaf):
        if isinstance(leaf, Ragged):
            return repr(leaf.spec), [describe(_, part) for part in leaf]
        if not isinstance(leaf, np.ndarray):
            return leaf
        return leaf.dtype, leaf.shape, leaf.flags.writeable, leaf.tolist()

    return nests.transform(nest, describe)


def moves(shape=FRAME.shape):
    return {"observation": Spec(shape, "uint8"), "action": STEP["b"]}


GOALS = {"goal": Later("observation"), "then": At("observation", [[0, 1], [3, 9]], pad="zero")}
CASES = {
    "plain": (STEP | VARYING, None, {}),
    "one leaf, twice": (STEP | VARYING, None, {"reads": ["b", "b"]}),
    "some varying leaves": (STEP | VARYING, None, {"reads": ["any", "a", "tokens"]}),
    "the last size": ({"first": Spec((None, None), "int8")} | VARYING, None, {"reads": "tokens"}),
    "no stored leaf": (STEP, None, {"reads": "n"}),
    "no signature": (None, None, {}),
    "windows": (STEP | VARYING, Windows(3, pad=True, tails=True), {}),
    "offsets": (STEP, Windows(3, before=1), {"reads": [At("a", [-1, 2], mask=True), At("b")]}),
    "episodes": (STEP | VARYING, Episodes(), {}),
    "episodes and offsets": (STEP, Episodes(), {"reads": ["a", At("a", 1), At("n", 1), "n"]}),
    "stacks": (moves(), Transitions(3, frame_stack=3, future=[""]), {}),
    "a horizon": (moves(), Transitions(3, frame_stack=3), {"n_step": 2, "discount": 0.5}),
    "goals": (moves(), Transitions(frame_stack=2, future=[""]), {"reads": GOALS}),
    "first axis": (moves((3, 32, 40)), Transitions(frame_stack=3, stack_axis=0), {}),
    "last axis": (moves((32, 40, 3)), Transitions(frame_stack=3, stack_axis=2), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_reader_decodes_what_the_shard_would_have(serve, case):
    signature, items, arguments = CASES[case]
    view = filled(serve, signature, items).view(**arguments)
    near, far = Reader(view, is_remote=False), Reader(view)
    for _ in range(2):  # the second time, it has the dictionaries
        info, data = far.sample(24)
        assert described(data) == described(near.sample(24).data)
        if case not in ("stacks", "goals"):  # whose goals are drawn
            assert described(data) == described(view.get(info.key).data)
    assert far.received < near.received / (0.9 if case == "no stored leaf" else 4)
    assert described(far.get_none().data) == described(view.get([]).data)


def test_only_the_leaves_of_the_view_cross_and_their_dictionaries_once(serve):
    replay = filled(serve, STEP)
    sizes = {}
    for field in ("", "a", "b"):
        reader = Reader(replay.view(field))
        reader.sample(16)
        first = reader.received
        reader.sample(16)
        assert first - reader.received > 1000
        sizes[field] = sum(map(len, reader.dictionaries.values()))
    assert sizes["a"] < sizes["b"] and sizes["a"] + sizes["b"] == pytest.approx(sizes[""], abs=50)

    reader.reads = Reader(replay.view("a")).reads
    info, data = reader.sample(16)
    assert (data == replay.get(info.key).data["a"]).all(), "each leaf's dictionary has its own name"


@pytest.mark.parametrize("reads", [None, "b"])
def test_jpeg_frames_cross_as_their_files(serve, reads):
    signature = STEP
    view = filled(serve, signature, Windows(2), {"a": Jpeg(10), "b": True}).view(reads)
    near, far = Reader(view, is_remote=False), Reader(view)
    for _ in range(2):
        assert described(far.sample(24).data) == described(near.sample(24).data)
    assert far.received < near.received / 4


def test_a_reader_with_no_room_for_dictionaries_is_sent_them_again(serve):
    replay = filled(serve, STEP)
    reader = Reader(replay)
    reader.most_dictionary_bytes = 1
    for _ in range(2):
        info, data = reader.sample(16)
        assert described(data) == described(replay.get(info.key).data)
        assert not reader.dictionaries
