"""Writes that give frames as JPEG files."""

import re

import numpy as np
import pytest
from camera_frames import FRAME, camera_file, camera_pixels, file_of, frame, lossy, pixels_of
from numpy.testing import assert_array_equal
from PIL import Image
from support import NUMBER, audit

from shmreplay import Jpeg, ReplayBuffer, SignatureError, Spec, Transitions, Windows

ITEM = {"front": FRAME, "n": NUMBER}
STEP = {"observation": FRAME, "action": NUMBER}
FILE = camera_file(0)


@pytest.fixture
def table(local_table):
    return local_table(signature=ITEM, compress={"front": Jpeg()})


def written(table, file):
    return table.get([table.insert({"front": file, "n": 0})]).data["front"][0]


def files(numbers):
    return np.vectorize(camera_file, [object])(numbers)


def without_huffman_tables(file):
    """As in motion JPEG, whose frames all use the standard's."""
    while (at := file.find(b"\xff\xc4", 0, file.index(b"\xff\xda"))) >= 0:
        file = file[:at] + file[at + 2 + int.from_bytes(file[at + 2 : at + 4], "big") :]
    return file


def turned_by_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    return file_of(frame(0), exif=exif)


REAL_FILES = {
    "4:4:4": file_of(frame(0), subsampling="4:4:4"),
    "4:2:2": FILE,
    "progressive": file_of(frame(0), progressive=True),
    "own tables": file_of(frame(0), optimize=True),
    "restart markers": file_of(frame(0), restart_marker_rows=1),
    "rgb": file_of(frame(0), keep_rgb=True, subsampling=0),
    "grey": file_of(frame(0), mode="L"),
    "exif": turned_by_exif(),
    "motion": without_huffman_tables(FILE),
    "padding at the end": FILE + bytes(50_000),
    "padding before the end": FILE[:-2] + bytes(7) + FILE[-2:],
    "longer than its pixels": file_of(frame(0), comment=b"x" * 60_000),
}


@pytest.mark.parametrize("kind", REAL_FILES)
def test_a_real_file_reads_back_as_pillow_decodes_it(table, kind):
    written(table, REAL_FILES["own tables"])  # which must not linger
    assert_array_equal(written(table, REAL_FILES[kind]), pixels_of(REAL_FILES[kind], "RGB"))
    assert table.info.compression_ratio > 1


@pytest.mark.parametrize("form", [bytearray, memoryview, lambda file: np.frombuffer(file, "uint8")])
def test_a_file_may_be_any_buffer(table, form):
    assert_array_equal(written(table, form(FILE)), camera_pixels(0))


@pytest.mark.parametrize("form", [list, tuple, np.array, lambda each: np.array(each, object)])
def test_a_batch_of_files(table, form):
    keys = table.extend({"front": form(files([0, 1, 2]).tolist()), "n": [0, 1, 2]})
    assert_array_equal(table.get(keys).data["front"], camera_pixels([0, 1, 2]))


def test_a_column_of_arrow(table):
    column = pytest.importorskip("pyarrow").array(files([0, 1]))
    keys = table.extend({"front": column, "n": [0, 1]})
    assert_array_equal(table.get(keys).data["front"], camera_pixels([0, 1]))


def test_files_and_pixels_in_one_batch(table):
    keys = table.extend({"front": [frame(0), FILE], "n": [0, 1]})
    assert_array_equal(table.get(keys).data["front"], [lossy(frame(0)), camera_pixels(0)])


def test_a_file_is_forgotten_after_its_write(table):
    pixels = written(table, FILE)
    assert_array_equal(written(table, pixels), lossy(pixels))


def test_a_reservation_takes_a_file(table):
    with table.reserve() as item:
        item["front"] = FILE
    assert_array_equal(table.sample(1).data["front"][0], camera_pixels(0))


def test_leaves_of_other_shapes_with_the_same_pixels(local_table):
    wide, tall = np.full((32, 64), 7, np.uint8), np.full((64, 32), 7, np.uint8)
    signature = [
        Spec(wide.shape, "uint8"),
        Spec(tall.shape, "uint8"),
        Spec((2, 3, 40, 56), "uint8"),
    ]
    table = local_table(signature=signature, compress={"": Jpeg()})
    data = table.get([table.insert([file_of(wide), file_of(tall), files([1, 2])])]).data
    assert (data[0] == 7).all() and (data[1] == 7).all()
    assert_array_equal(data[2][0], np.moveaxis(camera_pixels([1, 2]), -1, 1))


def with_size(file, height, width):
    at = file.index(b"\xff\xc0") + 5
    return file[:at] + height.to_bytes(2, "big") + width.to_bytes(2, "big") + file[at + 4 :]


BAD_FILES = {
    "height and width are 56 and 40, not 40 and 56": camera_file(0, (56, 40, 3)),
    "height and width are 65000 and 65000": with_size(FILE, 65000, 65000),
    "it has 4 channels, not 3": file_of(frame(0), mode="CMYK"),
    "table 0x00 was not defined": FILE.replace(b"\xff\xdb", b"\xff\xfe"),
    "Empty input file": b"",
    "Not a JPEG file": b"\x89PNG\r\n\x1a\n",
    "Premature end of JPEG file": FILE[:-2],
    "premature end of data segment": FILE[:-200] + FILE[-2:],
    "extraneous bytes": FILE[:-2] + FILE[-200:],
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_by_name_and_nothing_is_stored(table, message):
    table.delete([table.insert({"front": FILE, "n": 0})])  # whose tables must not linger
    with pytest.raises(SignatureError, match=f"front.* and this one is refused: .*{message}"):
        written(table, BAD_FILES[message])
    with pytest.raises(SignatureError, match=f"front.* and file 70 is refused: .*{message}"):
        table.extend({"front": [FILE] * 70 + [BAD_FILES[message]], "n": np.arange(71)})
    assert table.info.current_size == 0
    assert audit(table) == []


@pytest.mark.parametrize("kind", ["4:2:2", "progressive"])
def test_a_file_cut_off_anywhere_is_refused(table, kind):
    for length in range(len(REAL_FILES[kind])):
        with pytest.raises(SignatureError):
            written(table, REAL_FILES[kind][:length])


def test_a_changed_byte_is_refused_or_reads_back_as_it_decodes(table):
    refused = 0
    for at in range(0, len(FILE), 2):
        damaged = FILE[:at] + bytes([FILE[at] ^ 0x55]) + FILE[at + 1 :]
        try:
            found = written(table, damaged)
        except SignatureError:
            refused += 1
        else:
            assert_array_equal(table.get(table.keys()[-1:]).data["front"][0], found)
    assert refused > len(FILE) // 8


def test_colour_is_not_dropped_for_a_grey_leaf(local_table):
    table = local_table(signature=Spec((40, 56), "uint8"), compress={"": Jpeg()})
    with pytest.raises(SignatureError, match="it has 3 channels, not 1"):
        table.insert(FILE)


@pytest.mark.parametrize(
    ("front", "message"),
    [(FILE, "must be a list with a value for each item"), ([FILE, None], "a frame of")],
)
def test_a_batch_needs_a_frame_for_each_item(table, front, message):
    with pytest.raises(SignatureError, match=re.escape(message)):
        table.extend({"front": front, "n": [0, 1]})


def test_only_a_jpeg_leaf_takes_files(local_table):
    table = local_table(signature=[FRAME, FRAME], compress={"0": Jpeg(), "1": True})
    with pytest.raises(SignatureError, match="it is a bytes"):
        table.insert([FILE, FILE])


def test_a_long_run_of_steps_goes_in_whole_or_not_at_all(local_table):
    options = {"signature": ITEM, "compress": {"front": Jpeg()}, "max_size": 1000}
    table = local_table(items=Windows(2), **options)
    numbers = np.arange(400) % 7
    given = files(range(7))[numbers].tolist()
    with table.stream() as stream:
        with pytest.raises(SignatureError, match="front"):
            stream.extend({"front": [*given[:-1], FILE[:99]], "n": numbers})
        assert table.info.current_size == 0
        stream.extend({"front": given, "n": numbers})
        stream.append({"front": FILE, "n": 0})
    data = table.get(table.keys()).data
    assert_array_equal(data["front"], camera_pixels(range(7))[data["n"]])


@pytest.mark.parametrize("has_text", [False, True])
def test_first_and_final_observations_of_a_vector(local_table, has_text):
    step = STEP | {"action": Spec((), str if has_text else int)}
    table = local_table(signature=step, compress={"observation": Jpeg()}, items=Transitions())
    with table.stream(num_envs=2, autoreset="same_step") as stream:
        stream.start(files([0, 10]))
        actions, ends = ["up"] * 2 if has_text else [0, 0], [False, True]
        finals = [None, camera_file(11)]
        keys = stream.step(actions, [0, 0], files([1, 20]), ends, ends, final_observation=finals)
    data = table.get(keys).data
    assert_array_equal(data["observation"], camera_pixels([0, 10]))
    assert_array_equal(data["next_observation"], camera_pixels([1, 11]))


def test_recorded_rows(local_table):
    table = local_table(signature=STEP, compress={"observation": Jpeg()}, items=Transitions())
    with table.stream() as stream:
        for first in (0, 2):
            given, zeros = files(range(first, first + 3)).tolist(), [0, 0]
            stream.extend(given[:-1], zeros, zeros, given[1:], zeros, zeros)
    assert_array_equal(table.get(table.keys()).data["observation"], camera_pixels(range(4)))
    assert table.info.num_episodes == 1


def test_a_stack_is_a_file_for_each_frame(local_table):
    table = local_table(
        signature=STEP | {"observation": Spec((40, 56, 6), "uint8")},
        compress={"observation": Jpeg()},
        items=Transitions(frame_stack=2, stack_axis=-1),
    )
    with table.stream() as stream:
        stream.start(files([0, 1]))
        stream.step(0, 0, files([1, 2]), False, False)
    expected = np.concatenate(camera_pixels([1, 2]), -1)
    assert_array_equal(table.sample(1).data["next_observation"][0], expected)


@pytest.mark.parametrize(("layout", "shape"), [(None, (40, 56, 3)), ("chw", (3, 40, 56))])
def test_a_first_file_tells_an_inferred_signature_its_shape(local_table, layout, shape):
    table = local_table(signature="infer", compress={"front": Jpeg(layout=layout)})
    for bad in (b"no picture", FILE[:-50]):
        with pytest.raises(SignatureError, match="front"):
            table.insert({"front": bad, "n": 0})
        assert table.signature is None
    table.extend({"front": files([0, 1]), "n": np.arange(2)})
    assert table.signature["front"] == Spec(shape, "uint8")


def test_so_does_a_first_transition(local_table):
    table = local_table(signature="infer", compress={"observation": Jpeg()}, items=Transitions())
    with table.stream() as stream:
        stream.start(FILE)
        stream.step(0, 0.0, camera_file(1), False, False)
    data = table.sample(1).data
    assert_array_equal([data["observation"], data["next_observation"]], camera_pixels([[0], [1]]))


@pytest.mark.parametrize(("make", "stored"), [(frame, lossy), (camera_file, pixels_of)])
def test_a_replay_buffer_follows_an_episode_of_lossy_frames(make, stored):
    with ReplayBuffer(10, n_step=2, compress={"observation": Jpeg()}) as replay:
        for n in range(3):
            replay.add(make(n), n, 1.0, make(n + 1), n == 2)
        found = replay.get(replay.keys()).data["next_observation"]
        assert replay.info.num_episodes == 1
    assert_array_equal(found, [stored(make(n)) for n in (2, 3, 3)])


def as_row(file):
    return np.frombuffer(file, np.uint8)


@pytest.mark.parametrize("form", [bytearray, memoryview, as_row, lambda f: as_row(f)[:, None]])
def test_a_file_in_any_form_tells_the_shape_of_a_first_write(form):
    first, second = camera_file(0), camera_file(1)
    with ReplayBuffer(10, compress={"observation": Jpeg()}) as replay:
        data = replay.get(replay.add(form(first), 0, 1.0, form(second), True)).data
    assert_array_equal(data["observation"][0], pixels_of(first))
    assert_array_equal(data["next_observation"][0], pixels_of(second))


def test_a_picture_of_floats_is_told_how_to_become_bytes():
    picture = np.zeros((8, 8, 3))
    replay = ReplayBuffer(10, compress={"observation": Jpeg()})
    with replay, pytest.raises(SignatureError, match=r"image \* 255"):
        replay.add(picture, 0, 1.0, picture, True)
