"""The kinds of data that the release 0.2.0 added load from its pickle, which this file wrote."""

import pickle
from pathlib import Path

import numpy as np

from shmreplay import Goal, Jpeg, Server, Spec, Table, Transitions, Windows, selectors

FIXTURE = Path(__file__).parent / "0.2.0" / "core.pickle"
STEP = {"observation": Spec((8, 8, 3), "uint8"), "action": Spec((), "int64")}


def tables():
    return [
        Table(
            "camera",
            selectors.Recent(100),
            max_size=10,
            signature=STEP,
            items=Transitions(3, before=1),
            compress={"observation": Jpeg(80, layout="hwc")},
        ),
        Table(
            "windows",
            selectors.Prioritized(0.5, stratified=True),
            max_size=10,
            signature="infer",
            items=Windows(2, before=2),
        ),
    ]


def test_tables_are_those_that_are_made_today_and_can_be_served():
    old = pickle.loads(FIXTURE.read_bytes())["tables"]
    assert list(map(repr, old)) == list(map(repr, tables()))
    picture = np.full((8, 8, 3), 128)
    with Server(old) as server, server.attach("camera") as camera:
        with camera.stream() as stream:
            stream.step(0, 1.0, picture, True, False, observation=picture)
        assert np.array_equal(camera.sample(1).data["observation"][0], picture)


def test_a_goal_keeps_its_fields():
    goal = pickle.loads(FIXTURE.read_bytes())["goal"]
    assert (type(goal), goal.value.tolist(), goal.offset.tolist()) == (Goal, [0.5], [3])


if __name__ == "__main__":
    goal = Goal(np.array([0.5]), np.array([3]))
    FIXTURE.write_bytes(pickle.dumps({"tables": tables(), "goal": goal}))
