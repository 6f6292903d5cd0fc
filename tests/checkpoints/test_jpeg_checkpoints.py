"""Run this file to write the folder format-3-jpeg anew, which must load for ever once released."""

import random
from pathlib import Path

import numpy as np
import psutil
import pytest
import xxhash
from camera_frames import FRAME, camera_file, camera_pixels, file_of, frame, frames, lossy
from local_tables import LocalTables
from numpy.testing import assert_array_equal
from saved_tables import bytes_written, read_manifest, saved_columns, write_manifest
from support import NUMBER, audit, make_table, run_python

from shmreplay import CheckpointError, Jpeg, Spec, checkpoint

FIXTURE = Path(__file__).parent / "format-3-jpeg"
ITEM = {"front": FRAME, "planes": Spec((2, 3, 40, 56), "uint8"), "n": NUMBER}
COMPRESS = {"front": Jpeg(), "planes": Jpeg(70)}


def table_with(compress=COMPRESS, signature=ITEM, **options):
    return LocalTables(make_table(signature=signature, compress=compress, **options)).attach(
        "replay"
    )


def filled(replay, numbers=range(4)):
    for n in numbers:
        planes = np.moveaxis(frames([n + 50, n + 90]), -1, 1)
        replay.insert({"front": camera_file(n), "planes": planes, "n": n})
    return replay


def contents(replay):
    assert audit(replay) == []
    return replay.get(replay.keys()).data


def assert_same(found, expected):
    for field in ITEM:
        assert_array_equal(found[field], expected[field], strict=True)


def saved_bytes(path):
    return b"".join(file.read_bytes() for file in path.rglob("*.blob.npy"))


def test_the_fixture_is_read_and_loaded():
    replay = table_with()
    replay.load(FIXTURE)
    saved = checkpoint.Checkpoint(FIXTURE).table()
    assert_same(saved.read(range(4)), contents(replay))
    for field, expected in contents(filled(table_with())).items():
        assert abs(contents(replay)[field] - expected.astype(float)).mean() < 0.5


def test_a_save_holds_the_very_files_and_an_incremental_one_adds_the_new(tmp_path):
    replay = filled(table_with(), range(30))
    whole = bytes_written(replay, tmp_path)
    assert bytes_written(filled(replay, [30]), tmp_path) < whole / 4
    for n in range(31):
        assert camera_file(n) in saved_bytes(tmp_path)
        assert file_of(frame(n + 50), 70) in saved_bytes(tmp_path)
    other = table_with()
    other.load(tmp_path)
    assert_same(contents(other), contents(replay))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compress": {"front": Jpeg(20), "planes": Jpeg(99)}},
        {"compress": COMPRESS | {"n": True}},
        {"compress": COMPRESS | {"n": True}, "max_size": 3},
        {"compress": {"front": Jpeg(), "planes": False}, "signature": "infer"},
    ],
    ids=str,
)
def test_a_field_that_stays_jpeg_is_never_encoded_again(tmp_path, options):
    source, replay = filled(table_with()), table_with(**options)
    source.save(tmp_path / "first")
    replay.load(tmp_path / "first")
    assert_same(contents(replay), source.get(replay.keys()).data)
    replay.save(tmp_path / "second")
    assert camera_file(3) in saved_bytes(tmp_path / "second")


@pytest.mark.parametrize("compress", [False, True, ["front", "planes"]], ids=str)
def test_a_lossless_table_takes_the_decoded_frames_and_gives_its_own(tmp_path, compress):
    source, exact = filled(table_with()), table_with(compress)
    source.save(tmp_path)
    exact.load(tmp_path)
    assert_same(contents(exact), contents(source))
    exact.save(tmp_path, incremental=True)
    assert b"JFIF" not in saved_bytes(tmp_path)
    source.load(tmp_path)
    assert_array_equal(contents(source)["front"], lossy(camera_pixels(range(4))))


def test_a_process_that_declares_no_jpeg_reads_it():
    code = """
        import sys, shmreplay
        with shmreplay.Server([shmreplay.Table.queue("replay", 9, signature="infer")]) as server:
            server.attach("replay").load(sys.argv[1])
            print(server.attach("replay").sample(4).data["front"].shape)
    """
    assert run_python(code, FIXTURE).stdout == "(4, 40, 56, 3)\n"


def test_resume_takes_the_frames_over(server_name, serve):
    def start():
        return serve(make_table(signature=ITEM, compress=COMPRESS), name=server_name, resume=True)

    first = start()
    before = contents(filled(first.attach("replay")))
    psutil.Process(first.pid).kill()
    first.wait()
    replay = filled(start().attach("replay"), [4])
    assert_same(replay.get(replay.keys()[:4]).data, before)


def spoil(path, change):
    """Changes the stored blobs, and keeps their checksum right."""
    manifest = read_manifest(path)
    entry = saved_columns(manifest)["blob"]["values"]
    blobs = np.frombuffer(change(np.load(path / entry["file"]).tobytes()), np.uint8)
    file = path / entry["file"]
    file.write_bytes(file.read_bytes()[: -len(blobs)] + blobs.tobytes())
    entry["xxh3_64"] = xxhash.xxh3_64_hexdigest(blobs)
    write_manifest(path, manifest)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            b"\xff\xc0\0\x11\x08\0\x28\0\x38",
            b"\xff\xc0\0\x11\x08\xfd\xe8\xfd\xe8",
            "65000 and 65000",
        ),
        (b"\x01\x28\x38\x03\0", b"\x01\x29\x38\x03\0", "no whole number of frames"),
        (camera_file(1)[-99:], bytes(99), "Premature end"),
    ],
)
@pytest.mark.parametrize("compress", [COMPRESS, False], ids=["as stored", "decoded"])
def test_damage_is_refused_despite_a_right_checksum(tmp_path, compress, old, new, message):
    filled(table_with()).save(tmp_path)
    spoil(tmp_path, lambda blobs: blobs.replace(old, new))
    replay = table_with(compress)
    with pytest.raises(CheckpointError, match=f"is damaged.*{message}"):
        replay.load(tmp_path)
    assert len(replay) == 0
    with pytest.raises(CheckpointError, match=message):
        checkpoint.Checkpoint(tmp_path).table().read(range(4))


def test_any_changed_byte_is_refused_or_can_be_read(tmp_path):
    source, numbers = filled(table_with(), [0]), random.Random(0)
    refused = 0
    for at in [*range(24), *numbers.sample(range(24, 3000), 24)]:
        source.save(tmp_path)
        spoil(
            tmp_path, lambda blobs, at=at: blobs[:at] + bytes([blobs[at] ^ 0x83]) + blobs[at + 1 :]
        )
        replay = table_with(COMPRESS | {"n": bool(at % 2)})
        try:
            replay.load(tmp_path)
        except CheckpointError:
            refused += 1
        contents(replay)
    assert refused > 16


if __name__ == "__main__":
    filled(table_with()).save(FIXTURE)
