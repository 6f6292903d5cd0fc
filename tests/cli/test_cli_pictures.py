"""peek --png: every frame is on the sheet, pixel for pixel."""

import numpy as np
import pytest
from cli_support import HOSTILE, error_of, run, run_json
from PIL import Image
from support import make_table

from shmreplay import Episodes, Server, Spec, Transitions, Windows
from shmreplay.cli import pictures

HEIGHT, WIDTH = 64, 48
RANDOM = np.random.default_rng(0)
GRAY = RANDOM.integers(0, 256, (4, HEIGHT, WIDTH), np.uint8)
GRAY[:, 0, :2] = 0, 255
RGB = RANDOM.integers(0, 256, (3, HEIGHT, WIDTH, 3), np.uint8)
MASK = GRAY[0] > 127
WITH_HOLES = np.where(MASK, GRAY[0] / 255, np.nan)
WITH_HOLES[0, :2] = -np.inf, np.inf  # where the frame is black and white

# What is stored, and the frames that it must be drawn as.
LAYOUTS = {
    "gray": (GRAY[0], GRAY[:1]),
    "one channel, last": (GRAY[0][..., None], GRAY[:1]),
    "gray stack": (GRAY, GRAY),
    "gray stack, last": (np.moveaxis(GRAY, 0, -1), GRAY),
    "rgb": (RGB[0], RGB[:1]),
    "rgb, first": (np.moveaxis(RGB[0], -1, 0), RGB[:1]),
    "rgb stack": (RGB, RGB),
    "rgb stack, first": (np.moveaxis(RGB, -1, 1), RGB),
    "channel stack": (np.concatenate(RGB, axis=-1), RGB),
    "channel stack, first": (np.concatenate(np.moveaxis(RGB, -1, 1)), RGB),
    "floats to 1": ((GRAY / 255).astype(np.float32), GRAY),
    "centred floats": (GRAY / 255 - 0.5, GRAY),
    "huge floats": ((GRAY / 127.5 - 1) * 1.7e308, GRAY),
    "not finite": (WITH_HOLES, [np.where(MASK, GRAY[0], 0).astype(np.uint8)]),
    "depth": (GRAY[0].astype(np.uint16) * 100, GRAY[:1]),
    "bool": (MASK, [MASK.astype(np.uint8) * 255]),
    "small": (GRAY[0, :8, :8], [GRAY[0, :8, :8].repeat(8, 0).repeat(8, 1)]),
}


@pytest.fixture(scope="module")
def server():
    frame, action = Spec.like(GRAY[0]), Spec((), "int64")
    step = {"pixels": frame, "state": Spec((17,), "float32")}
    tables = [
        make_table("free", None),
        make_table("windows", step, items=Windows(8, pad=True)),
        make_table("episodes", Spec((None, None), "uint8"), items=Episodes()),
        make_table(
            "stacks", {"observation": frame, "action": action}, items=Transitions(frame_stack=3)
        ),
        make_table("vacant", frame),
    ]
    with Server(tables) as started:
        yield started


@pytest.fixture
def draw(server, tmp_path):
    def check(target, frames, count=None):
        path = tmp_path / "sheet"
        output = run("peek", target, "-n", 1, "--png", path)
        assert f"Drew {count or len(frames)} frame" in output
        with Image.open(path, formats=["PNG"]) as image:
            sheet = np.asarray(image)
        places = [place_of(frame, sheet) for frame in frames]
        assert places == sorted(places)

    return check


def place_of(frame, sheet):
    frame = np.broadcast_to(np.atleast_3d(frame), (*frame.shape[:2], 3))
    for top, left in np.argwhere((sheet == frame[0, 0]).all(axis=-1)):
        if np.array_equal(sheet[top : top + len(frame), left : left + frame.shape[1]], frame):
            return top, left
    raise AssertionError("a frame is not on the sheet")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_drawn_as_its_frames(server, draw, layout):
    stored, frames = LAYOUTS[layout]
    server.attach("free").insert({HOSTILE: stored, "text": "words", "state": np.zeros(17)})
    draw("free", frames)


def test_a_window_is_its_steps_and_a_window_of_vectors_is_no_image(server, draw, tmp_path):
    replay = server.attach("windows")
    with replay.stream() as stream:
        stream.extend({"pixels": GRAY[:3], "state": np.ones((3, 17))})
    frames = [*GRAY[:3], *np.zeros((5, HEIGHT, WIDTH), np.uint8)]
    draw("windows", frames)
    replay.save(tmp_path / "saved")
    draw(tmp_path / "saved", frames)


def test_an_episode_may_have_frames_of_any_size_and_is_cut_when_long(server, draw, monkeypatch):
    frames = [GRAY[0], GRAY[1, :, :20], GRAY[2]]
    with server.attach("episodes").stream() as stream:
        stream.extend(frames)
    draw("episodes", frames)
    monkeypatch.setattr(pictures, "_MOST_FRAMES", 2)
    draw("episodes", frames[:2])


def test_a_stack_of_three_gray_frames_is_not_one_in_colour(server, draw):
    with server.attach("stacks").stream() as stream:
        stream.start(GRAY[0])
        for frame in GRAY[1:]:
            stream.step(0, 0.0, frame, False, False)
    # Of next_observation, and then observation's one frame that is not in that too.
    draw("stacks", [*GRAY[1:], GRAY[0]], count=6)


def test_json_stays_json(server, tmp_path):
    server.attach("free").insert(GRAY[0])
    assert len(run_json("peek", "free", "-n", 1, "--png", tmp_path / "a.png")["items"]) == 1
    assert (tmp_path / "a.png").exists()


def test_a_refusal_leaves_the_file_as_it_is(server, tmp_path, monkeypatch):
    path = tmp_path / "earlier.png"
    path.write_text("earlier")
    server.attach("free").insert({"state": np.zeros((3, 17)), "waves": np.zeros((9, 9), complex)})
    assert "no image to draw" in error_of("peek", "free", "-n", 1, "--png", path)
    assert "no item to draw" in error_of("peek", "vacant", "--png", path)
    server.attach("free").insert(GRAY)
    assert "No such file" in error_of("peek", "free", "--png", tmp_path / "absent" / "a.png")
    monkeypatch.setattr(pictures, "_MOST_PIXELS", 1000)
    assert "fewer items with --count" in error_of("peek", "free", "--png", path)
    assert path.read_text() == "earlier"
