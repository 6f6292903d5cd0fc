"""Mistakes in naming fields get an error that says what to name instead."""

import numpy as np
import pytest
from support import NUMBER, make_table, usage

from shmreplay import SignatureError, Spec, Transitions, Windows


def test_a_dict_of_flags_is_not_taken_for_a_list_of_fields(local_table):
    frame = Spec((4096,), "uint8")
    signature, flags = {"a": frame, "b": frame}, {"a": True, "b": False}
    with pytest.raises(TypeError, match="mutable must list fields"):
        make_table(signature=signature, mutable=flags)
    replay = local_table(signature=signature, compress=flags)
    replay.insert({"a": np.zeros(4096), "b": np.zeros(4096)})
    assert usage(replay)["row_bytes"] == 4096  # "b" lies in the row, and "a" does not


@pytest.mark.parametrize(
    ("observation", "remedy"),
    [(NUMBER, "a single leaf, which '' names"), ({"goal": NUMBER}, r"\['goal'\], and the paths")],
)
def test_a_future_field_that_starts_at_the_signature_is_explained(observation, remedy):
    signature = {"observation": observation, "action": NUMBER}
    with pytest.raises(ValueError, match=remedy):
        make_table(signature=signature, items=Transitions(future="observation.goal"))


def test_a_refused_first_write_names_its_fault_and_fixes_no_signature(open_table):
    handle = open_table(signature="infer", version="v", items=Windows(1))
    with handle.stream(2) as stream:
        for step in ({"a": np.arange(2)}, {"v": np.ones(2)}):
            with pytest.raises(SignatureError, match=r"first write .* 'replay': version"):
                stream.append(step)
        with pytest.raises(SignatureError, match=r"where .* masked"):
            stream.append({"v": np.arange(2)}, where=np.ma.array([True, True], mask=[0, 1]))
        assert handle.signature is None
        assert len(stream.append({"v": np.arange(2)})) == 2
