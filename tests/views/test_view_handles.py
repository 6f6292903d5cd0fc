"""A view as a handle: each way of reading, what it refuses, and where it can go."""

import collections
import dataclasses
import pickle
import threading

import numpy as np
import pytest
from support import NUMBER, make_table, run_python, wait_until

from shmreplay import (
    At,
    CheckpointError,
    DeadlineExceededError,
    Episodes,
    Later,
    Padded,
    SignatureError,
    Spec,
    Transitions,
    Windows,
    rate_limiters,
    selectors,
    storage,
)

STEP = {"observation": {"x": NUMBER, "y": NUMBER}, "action": NUMBER}
PAIR = {"a": NUMBER, "b": Spec((2,), "float32")}
QUEUE = {
    "sampler": selectors.Fifo(),
    "max_times_sampled": 1,
    "rate_limiter": rate_limiters.Queue(100),
}
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Batch:
    old: object
    new: object


class Unwanted:
    def __reduce__(self):
        return pytest.fail, ("a leaf that was not asked for was unpickled",)


def write_numbers(replay, *episodes):
    with replay.stream() as stream:
        for episode in episodes:
            stream.extend(np.array(episode))
            stream.end_episode()
    return replay


def write_transitions(replay, count):
    with replay.stream() as stream:
        stream.start({"x": 0, "y": 0})
        for time in range(1, count + 1):
            stream.step(time, time, {"x": time, "y": -time}, time == count, False)
    return replay


def test_every_way_of_reading_gives_the_views_data(local_table):
    replay = write_numbers(local_table(items=Windows(2, before=1), **QUEUE), range(20))
    view = replay.view({"past": At("", [-1, 0])})
    assert view.get(replay.keys()[:1]).data["past"].tolist() == [[0, 0]]
    assert view.sample(2).data["past"].tolist() == [[0, 0], [0, 1]]
    with view.claim(1) as claim:
        assert claim.data["past"].tolist() == [[1, 2]]
    assert view.borrow(1)[0].data["past"].tolist() == [2, 3]
    for step in (1, 2):  # the second is not contiguous
        out = {"past": np.zeros((1, 2 * step), np.int64)[:, ::step]}
        assert view.sample(1, out=out).data is out
        assert out["past"].tolist() == [[2 + step, 3 + step]]
    with pytest.raises(SignatureError, match="shaped like the data"):
        view.sample(1, out={"other": np.zeros((1, 2), np.int64)})
    replay.finish()
    batches = [batch.data["past"][:, 1].tolist() for batch in view.batches(5, prefetch=1)]
    assert batches == [[6, 7, 8, 9, 10], [11, 12, 13, 14, 15], [16, 17, 18]]


@pytest.mark.parametrize("extras", [{}, {"extras": Spec((), str)}], ids=["fixed", "varying"])
def test_every_way_of_reading_takes_the_views_horizon(extras, local_table):
    replay = local_table(signature=STEP | extras, items=Transitions(3, 0.5), **QUEUE)
    with replay.stream() as stream:
        stream.start({"x": 0, "y": 0})
        for _ in range(10):
            stream.step(0, 1.0, {"x": 0, "y": 0}, False, False, **dict.fromkeys(extras, "text"))
    view = replay.view(n_step=2, discount=0.25)
    found = [view.get(replay.keys()[:1]), view.sample(1), view.borrow(1)[0], view.claim(1)]
    found.append(next(view.batches(1)))
    assert [float(np.sum(each.data["reward"])) for each in found] == [1.25] * 5
    assert replay.sample(1).data["reward"].tolist() == [1.75]


def test_other_calls_act_on_the_table_and_each_handle_closes_alone(local_table):
    replay = local_table(signature=PAIR, mutable=["a"])
    view = replay.view("a")
    keys = [view.insert({"a": number, "b": [0, 0]}) for number in (1, 2)]
    view.update(keys[:1], {"a": [7]})
    assert (view.signature, len(view)) == (PAIR, 2)
    assert view.get(keys).data.tolist() == [7, 2]
    assert set(view.view().sample(1).data) == {"a", "b"}
    other = replay.view("b")
    view.close()
    with pytest.raises(ValueError, match="closed"):
        view.sample(1)
    replay.close()
    assert other.sample(3).data.shape == (3, 2)


def test_the_data_is_the_same_nest_as_the_reads(local_table):
    signature = {"images.front": NUMBER, "arm": Pair(NUMBER, [NUMBER, NUMBER])}
    replay = local_table(signature=signature)
    keys = [replay.insert({"images.front": 1, "arm": Pair(2, [3, 4])})]
    reads = {"z": Batch("arm", ("images.front", None)), "a": [Pair("arm.right.1", "arm.right.1")]}
    view = replay.view(reads)
    reads["a"].clear()
    data = view.get(keys).data
    assert data == {"z": Batch(Pair(2, [3, 4]), (1, None)), "a": [Pair(4, 4)]}
    assert list(data) == ["z", "a"]
    assert not np.shares_memory(*data["a"][0])
    assert replay.view({}).sample(1).data == {}


def test_paths_of_padded_windows_lead_into_their_steps(local_table):
    replay = local_table(signature={"mask": NUMBER}, items=Windows(3, pad=True))
    with replay.stream() as stream:
        stream.extend({"mask": [5, 6]}, ends=[False, True])
    assert replay.view("mask").sample(1).data.tolist() == [[5, 6, 0]]
    assert isinstance(replay.view().sample(1).data, Padded)


@pytest.mark.parametrize("compress", [False, ["tokens", "other", "image"]])
@pytest.mark.parametrize("items", [None, Windows(1)])
def test_a_leaf_that_is_not_asked_for_is_not_decoded(compress, items, local_table):
    signature = dict.fromkeys(["other", "tokens"], Spec((None,), "int64"))
    signature |= {"image": Spec((999,), "uint8"), "thing": Spec((), object), "word": Spec((), str)}
    replay = local_table(signature=signature, compress=compress, items=items)
    item = {"other": np.ones(50_000, int), "tokens": [3] * 99, "image": np.ones(999, np.uint8)}
    item |= {"thing": Unwanted(), "word": "é"}
    replay.stream().append(item) if items else replay.insert(item)
    view = replay.view([At("tokens"), At("word")] if items else ["tokens", "word"])
    (tokens,), (word,) = view.sample(1).data
    assert (tokens.tolist(), word) == ([3] * 99, "é")
    owner = tokens if tokens.base is None else tokens.base
    assert owner.nbytes < 2000  # so the other leaves were not copied with it
    tokens, word = view.borrow(1)[0].data
    assert (tokens.tolist(), word) == ([3] * 99, "é")


def test_a_view_of_a_plain_table_borrows_without_copying(local_table):
    replay = local_table(signature=PAIR, mutable=["a"])
    key = replay.insert({"a": 1, "b": [2, 3]})
    (alone,), (beside,) = replay.view("b").borrow(1), replay.view(["a", "b"]).borrow(1)
    assert np.shares_memory(alone.data, beside.data[1])
    replay.update([key], {"a": [9]})
    assert beside.data[0] == 1


def test_a_view_reads_a_table_on_a_disk(local_table, tmp_path):
    items = Transitions(3, 0.5, before=1)
    replay = local_table(signature=STEP, items=items, storage=storage.Memmap(tmp_path))
    view = write_transitions(replay, 3).view([At("action", [-1, 2]), "reward"], n_step=2)
    actions, rewards = view.get(replay.keys()).data
    assert (actions.tolist(), rewards.tolist()) == ([[1, 3], [1, 3], [2, 3]], [2, 3.5, 3])


def test_a_pickled_view_reads_the_same_in_another_process(open_table, tmp_path):
    replay = write_transitions(open_table(signature=STEP, items=Transitions(3, future="x")), 3)
    reads = {"r": "reward", "a": At("action", [[0], [1]]), "g": Later("observation.y", discount=1)}
    view = replay.view(reads, n_step=2, discount=1)
    (tmp_path / "view").write_bytes(pickle.dumps(view))
    code = """
        import pickle, sys
        view = pickle.load(open(sys.argv[1], "rb"))
        data = view.get(view.keys()[:1]).data
        print(data["r"].tolist(), data["a"].tolist(), data["g"].value.tolist())
    """
    assert run_python(code, tmp_path / "view").stdout == "[3.0] [[[1], [2]]] [-3]\n"
    assert "n_step=2" in repr(view)


def test_what_an_iterator_of_a_view_leaves_goes_to_that_views_next(local_table):
    limiter = {"rate_limiter": rate_limiters.Queue(2)}
    replay = local_table(signature=PAIR, **(QUEUE | limiter))
    replay.extend({"a": [1, 2], "b": np.zeros((2, 2))})
    batches = replay.view("a").batches(3, timeout=0)
    with pytest.raises(DeadlineExceededError):
        next(batches)
    batches.close()
    assert len(replay) == 0
    replay.extend({"a": [3, 4], "b": np.zeros((2, 2))})
    assert next(replay.batches(1)).data["a"].tolist() == [3]
    assert next(replay.view("a").batches(3)).data.tolist() == [1, 2, 4]


@pytest.mark.parametrize(
    ("items", "arguments", "message"),
    [
        (None, {"reads": "nothing"}, r"'nothing'.*'observation.y', 'action'"),
        (None, {"reads": At("action")}, "name the field by its path"),
        (None, {"n_step": 1}, "items=Transitions"),
        (Windows(3), {"discount": 0.5}, "items=Transitions"),
        (Windows(3), {"reads": At("reward")}, "'reward', but the signature has"),
        (Windows(3), {"reads": At("action", 3)}, "raise length from 3 to 4"),
        (Windows(3, before=1), {"reads": At("", [[0, -2]])}, "raise before from 1 to 2"),
        (Windows(3), {"reads": Later("observation")}, "future="),
        (Episodes(), {"reads": At("action", -1)}, "before an episode's first step"),
        (Episodes(), {"reads": At("action", 2**70)}, "past the end of any episode"),
        (Episodes(5), {"reads": At("action", 5)}, "raise max_length from 5 to 6"),
        (Transitions(2), {"reads": At("observation.x", 3)}, "raise n_step from 2 to 3"),
        (Transitions(2), {"reads": At("action", 2)}, "raise n_step from 2 to 3"),
        (Transitions(2), {"reads": At("truncated", 2)}, "raise n_step from 2 to 3"),
        (Transitions(2), {"reads": At("next_observation")}, "the signature has"),
        (Transitions(2), {"reads": "terminated"}, "the sample has"),
        (Transitions(2), {"n_step": 3}, "raise n_step from 2 to 3"),
        (Transitions(2), {"n_step": 0}, "n_step must be from 1"),
        (Transitions(2), {"discount": 1.5}, "from 0 to 1"),
        (Transitions(2), {"discount": float("nan")}, "from 0 to 1"),
        (Transitions(2), {"reads": Later("observation")}, "future="),
        (Transitions(future=""), {"reads": Later("action")}, "with At"),
        (Transitions(future=""), {"reads": At("action", -1)}, "raise before from 0 to 1"),
    ],
)
def test_a_read_that_cannot_work_is_refused_with_its_remedy(items, arguments, message, local_table):
    with pytest.raises(ValueError, match=message):
        local_table(signature=STEP, items=items).view(**arguments)


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda _: At("a", 1.0), TypeError),
        (lambda _: At("a", True), TypeError),
        (lambda _: At("a", [True, False]), TypeError),
        (lambda _: At("a", slice(2)), TypeError),
        (lambda _: At("a", []), ValueError),
        (lambda _: At("a", range(0)), ValueError),
        (lambda _: At("a", range(10**30)), ValueError),
        (lambda _: At("a", [[1], [2, 3]]), ValueError),
        (lambda _: At("a", pad=True), ValueError),
        (lambda _: At("a", mask="yes"), TypeError),
        (lambda _: At(["a", "b"]), TypeError),
        (lambda _: Later("a", discount=2), ValueError),
        (lambda _: Later("a", discount="0.9"), TypeError),
        (lambda _: Windows(2, before=-1), ValueError),
        (lambda _: Transitions(before=True), TypeError),
        (lambda replay: replay.view({"a": 1.5}), TypeError),
        (lambda replay: replay.view({"action", "reward"}), TypeError),
        (lambda replay: replay.view({"a": np.arange(2)}), TypeError),
        (lambda replay: replay.view(n_step=1.5), TypeError),
        (lambda replay: replay.view(discount=True), TypeError),
    ],
)
def test_a_malformed_argument_is_refused(make, error, local_table):
    with pytest.raises(error):
        make(local_table(signature=STEP, items=Transitions()))


def test_fields_that_cannot_be_told_apart_or_do_not_exist_are_refused(local_table):
    with pytest.raises(ValueError, match="both"):
        local_table(signature={"a.b": NUMBER, "a": {"b": NUMBER}}).view("a.b")
    with pytest.raises(ValueError, match="no signature"):
        local_table(signature=None).view("a")


@pytest.mark.parametrize("call", ["sample", "claim", "borrow", "batches"])
def test_a_view_of_an_inferred_signature_is_checked_before_any_item_is_drawn(call, local_table):
    replay = local_table(signature="infer", items=Windows(2), **QUEUE)
    with pytest.raises(ValueError, match="raise length"):
        replay.view(At("a", 2))
    right, wrong, errors = replay.view(At("a", 1)), replay.view("b"), []
    waits = threading.Event()
    attachment = replay._attached()
    await_format = attachment.await_format
    attachment.await_format = lambda *given: waits.set() or await_format(*given)

    def read():
        try:
            next(iter(getattr(wrong, call)(1)))
        except ValueError as error:
            errors.append(str(error))

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    wait_until(waits.is_set)
    replay.stream().extend({"a": np.array([4, 5])})
    reader.join()
    assert "names 'b'" in errors[0]
    assert right.sample(1).data.tolist() == [5]


@pytest.mark.parametrize("stride", [1, 2])
def test_a_checkpoint_that_has_its_episodes_whole_loads_under_a_longer_before(
    stride, local_table, tmp_path
):
    write_numbers(local_table(items=Windows(2, stride)), range(4), range(7, 11)).save(tmp_path)
    replay = local_table(items=Windows(2, stride, before=2))
    replay.load(tmp_path)
    found = replay.view(At("", [-2, -1, 0])).get(replay.keys()).data.tolist()
    expected = [[0, 0, 0], [0, 0, 1], [0, 1, 2], [7, 7, 7], [7, 7, 8], [7, 8, 9]]
    assert found == [each for each in expected if each[2] % 7 % stride == 0]


@pytest.mark.parametrize("lack", [{"max_size": 3}, {"items": Windows(2, 5, before=1)}], ids=str)
def test_one_that_lacks_steps_does_not(lack, local_table, tmp_path):
    write_numbers(local_table(**({"items": Windows(2, before=1)} | lack)), range(9)).save(tmp_path)
    with pytest.raises(CheckpointError, match=r"saved with before=1.*episodes\(\)"):
        local_table(items=Windows(2, before=2)).load(tmp_path)


def test_a_table_tells_its_before(serve):
    table = make_table(items=Windows(2, before=3))
    assert serve(table).attach("replay").table.items == table.items
