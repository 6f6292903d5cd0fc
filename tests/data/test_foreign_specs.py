"""Other libraries' specs as signatures."""

import numpy as np
import pytest
from support import make_table, usage

from shmreplay import Server, SignatureError, Spec, selectors


class DType:
    """As TensorFlow's: it has a name, and NumPy cannot read it."""

    __module__ = "tensorflow.python.framework.dtypes"

    def __init__(self, name):
        self.name = name


class TensorShape:
    """As TensorFlow's: iterable, unless the rank is unknown, and no tuple."""

    def __init__(self, sizes):
        self._sizes = sizes

    def __iter__(self):
        if self._sizes is None:
            raise ValueError("Cannot iterate over a shape with unknown rank.")
        return iter(self._sizes)


class TensorSpec:
    def __init__(self, shape, dtype):
        self.shape, self.dtype = TensorShape(shape), DType(dtype)


class BoundedTensorSpec(TensorSpec):
    def __init__(self, shape, dtype, minimum, maximum):
        super().__init__(shape, dtype)
        self.minimum, self.maximum = minimum, maximum


def test_tensor_specs_may_be_bounded_varying_or_strings(open_table):
    signature = {
        "bounded": BoundedTensorSpec([2], "int32", 0, 9),
        "varying": TensorSpec([None, 2], "float16"),
        "string": TensorSpec([], "string"),
    }
    handle = open_table(signature=signature)
    handle.insert({"bounded": [1, 2], "varying": np.ones((3, 2)), "string": b"\xff"})
    data = handle.sample(1).data
    assert (data["bounded"].dtype, data["bounded"].tolist()) == (np.int32, [[1, 2]])
    assert (data["varying"][0].dtype, data["varying"][0].shape) == (np.float16, (3, 2))
    assert data["string"].tolist() == [b"\xff"]
    assert handle.info.signature is signature
    with pytest.raises(ValueError, match=r"field 'x'.*unknown rank"):
        make_table(signature={"x": TensorSpec(None, "float32")})


def test_three_tables_of_a_million_items_start_small_and_take_mixed_shapes():
    signatures = {
        "none": None,
        "varying": TensorSpec([None, None], "float32"),
        "bounded": BoundedTensorSpec([2, 3], "float32", 0, 99),
    }
    tables = [
        make_table(name, signature, 1_000_000, sampler=selectors.Prioritized(1))
        for name, signature in signatures.items()
    ]
    with Server(tables) as server:
        handles = [server.attach(name) for name in signatures]
        parts = ("index_bytes", "rows_bytes", "arena_bytes")
        assert sum(usage(handle)[part] for handle in handles for part in parts) < 16_000_000
        mixed = [(2, 3), (1, 1), (0, 5), (300, 7)]
        for handle, shapes in zip(handles, ([*mixed, (), (4,)], mixed, mixed[:1]), strict=True):
            items = [np.arange(np.prod(s), dtype=np.float32).reshape(s) for s in shapes]
            by_key = {handle.insert(item, 1.0): item for item in items}
            info, data = handle.sample(200)
            assert set(info.key.tolist()) == set(by_key)
            for key, found in zip(info.key.tolist(), data, strict=True):
                np.testing.assert_array_equal(found, by_key[key], strict=True)


def test_dm_env_specs_and_time_steps(open_table):
    dm_env = pytest.importorskip("dm_env")
    from dm_env import specs

    observation = {
        "position": specs.BoundedArray((2,), np.float32, -1, 1),
        "instruction": specs.StringArray(()),
        "raw": specs.StringArray((2,), bytes),
    }
    number = specs.Array((), float)
    handle = open_table(
        signature=dm_env.TimeStep(specs.DiscreteArray(3), number, number, observation)
    )
    seen = {"position": np.zeros(2), "instruction": "go", "raw": [b"a", b""]}
    handle.insert(dm_env.termination(0.1, seen))
    step = handle.sample(1).data
    assert type(step) is dm_env.TimeStep and step.last().all()
    assert (step.step_type.dtype, step.reward.tolist()) == (np.int32, [0.1])
    assert step.observation["instruction"].tolist() == ["go"]
    assert step.observation["raw"].tolist() == [[b"a", b""]]
    with pytest.raises(SignatureError, match="not str"):  # so it is never unpickled
        handle.insert(dm_env.termination(0.1, seen | {"instruction": {1}}))


def test_samples_of_gymnasium_spaces_round_trip(open_table):
    spaces = pytest.importorskip("gymnasium").spaces
    box = spaces.Box(-1, 1, (2,), np.float32)
    leaves = {
        "box": box,
        "discrete": spaces.Discrete(5, start=-2),
        "binary": spaces.MultiBinary([2, 2]),
        "multi": spaces.MultiDiscrete([3, 4], np.int16),
        "text": spaces.Text(9),
        "sequence": spaces.Sequence(box),
        "stacked": spaces.Sequence(box, stack=True),
        "words": spaces.Sequence(spaces.Text(4)),
    }
    space = spaces.Tuple([spaces.Dict(leaves)], seed=0)
    handle = open_table(signature=space)
    items = [space.sample() for _ in range(10)]
    (data,) = handle.get([handle.insert(item) for item in items]).data
    for name in leaves:
        for found, (item,) in zip(data[name], items, strict=True):
            assert np.array_equal(found, item[name])
    assert all(data[name].dtype == leaves[name].dtype for name in list(leaves)[:4])
    for unknown in (spaces.OneOf([box]), spaces.Graph(box, None), spaces.Sequence(space)):
        with pytest.raises(ValueError, match=r"field 'x'.*is no spec"):
            make_table(signature={"x": unknown})


def test_an_array_stands_for_its_shape_and_dtype(open_table):
    handle = open_table(signature=[np.zeros((2, 3), np.uint8), np.float32(0)])
    assert Spec.like(handle.signature) == [Spec((2, 3), "uint8"), Spec((), "float32")]
    handle.insert([np.ones((2, 3)), 2])
    assert [(leaf.shape, leaf.dtype) for leaf in handle.sample(1).data] == [
        ((1, 2, 3), np.uint8),
        ((1,), np.float32),
    ]
