"""Whatever is wrong with a checkpoint, the error names the file and the table stays as it was."""

import copy
import json
import os
import random
import re
import shutil

import numpy as np
import pytest
import xxhash
from local_tables import LocalTables
from saved_tables import every_table, fill, read_manifest, saved_columns, state, write_manifest
from support import usage

from shmreplay import CheckpointError, Spec, checkpoint
from shmreplay.checkpoint.lists import write_list

DAMAGED = ["fixed", "variable", "described", "transitions"]


@pytest.fixture(scope="module")
def server():
    tables = LocalTables(*every_table())
    fill(tables)
    return tables


class Saved:
    def __init__(self, handle, path):
        self.handle, self.path = handle, path
        handle.save(path)
        self._before = self._state()
        self.manifest = read_manifest(path)
        self.table = self.manifest["tables"][0]
        self.files = [path / "manifest.json", *sorted(path.rglob("*.npy"))]

    def _state(self):
        return state(self.handle), usage(self.handle)["rows_in_use"]

    def is_refused(self, *words):
        with pytest.raises(CheckpointError) as refusal:
            self.handle.load(self.path)
        assert all(str(word) in str(refusal.value) for word in words), refusal.value
        assert self._state() == self._before

    def rewrite(self, entry, change):
        """Changes an array, and keeps its checksum right. Returns its file's name."""
        array = np.load(path := self.path / entry["file"])
        change(array)
        path.write_bytes(path.read_bytes()[: -array.nbytes] + array.tobytes())
        entry["xxh3_64"] = xxhash.xxh3_64_hexdigest(array.tobytes())
        write_manifest(self.path, self.manifest)
        return path.name


@pytest.fixture
def save(server, tmp_path):
    return lambda name: Saved(server.attach(name), tmp_path / "saved")


@pytest.mark.parametrize("name", DAMAGED)
def test_any_file_that_is_cut_off_grown_flipped_or_missing_is_named(save, name):
    saved, numbers = save(name), random.Random(0)
    for file in saved.files:
        whole = file.read_bytes()
        versions = [b"", whole[: len(whole) // 2], whole[:-1], whole + b"\0"]
        for place in (0, 20, len(whole) - 1, numbers.randrange(len(whole))):
            flipped = bytearray(whole)
            flipped[place] ^= 1 << numbers.randrange(8)
            versions.append(flipped)
        for version in versions:
            file.write_bytes(version)
            saved.is_refused(file.name)
        file.unlink()
        saved.is_refused(file.name)
        os.mkfifo(file)
        saved.is_refused(file.name)
        file.unlink()
        file.write_bytes(whole)
    saved.handle.load(saved.path)


def test_a_long_file_that_is_flipped_or_cut_off_during_a_load_is_named(local_table, tmp_path):
    replay = local_table(signature=Spec((1 << 20,), "uint8"), max_size=52)
    replay.extend(np.ones((52, 1 << 20), np.uint8))
    replay.save(tmp_path)
    replay.reset()
    with (leaf := next(tmp_path.rglob("0.leaf0.npy"))).open("r+b") as file:
        file.seek(20 << 20)
        file.write(b"\3")
    with pytest.raises(CheckpointError, match=r"leaf0\.npy.*checksum"):
        replay.load(tmp_path)
    with pytest.raises(CheckpointError, match=r"leaf0\.npy.*cut short"):
        checkpoint.load(
            replay._attached(), tmp_path, progress=lambda *_: os.truncate(leaf, 51 << 20)
        )
    assert usage(replay)["rows_in_use"] == 0


def test_a_changed_digit_in_the_manifest_is_noticed(save):
    saved = save("fixed")
    saved.table["counters"]["sampled"] += 1
    saved.files[0].write_text(json.dumps(saved.manifest))
    saved.is_refused("manifest.json", "checksum")


def test_another_processors_long_doubles_are_refused(local_table, tmp_path):
    handle = local_table(signature=Spec((), "longdouble"))
    handle.insert(1.5)
    saved = Saved(handle, tmp_path / "saved")
    handle.load(saved.path)
    saved.table["long_double_bits"] = {63: 112, 112: 63}[saved.table["long_double_bits"]]
    write_manifest(saved.path, saved.manifest)
    saved.is_refused("longdouble", "another processor")


def test_a_damaged_checkpoint_does_not_fix_an_inferred_signature(server, save):
    saved = save("fixed")
    image = saved.path / saved_columns(saved.manifest)["leaf1"]["values"]["file"]
    image.write_bytes(image.read_bytes()[:-1] + b"\xff")
    with pytest.raises(CheckpointError, match="checksum"):
        server.attach("uninferred").load(saved.path)
    assert server.attach("uninferred").signature is None


@pytest.mark.parametrize(
    "form", ["../outside/{name}", "{outside}/{name}", "a/../../outside/{name}"]
)
def test_a_path_that_leaves_the_folder_is_refused(save, tmp_path, form):
    saved = save("fixed")
    shutil.copytree(saved.path / saved.manifest["data"], tmp_path / "outside")
    entry = saved.table["fields"]["key"]
    entry["file"] = form.format(outside=tmp_path / "outside", name=os.path.basename(entry["file"]))
    write_manifest(saved.path, saved.manifest)
    saved.is_refused("manifest.json", "inside the checkpoint's folder")


@pytest.mark.parametrize("count", [2**31 - 1, 10**30])
def test_absurd_sizes_are_refused_before_anything_is_allocated(save, count):
    saved = save("fixed")
    counters = saved.table["counters"]
    counters["inserted"] += count - counters["size"]
    counters["size"] = saved.table["rows"] = count
    for entry in saved.table["fields"].values():
        entry["count"] = count
    write_manifest(saved.path, saved.manifest)
    saved.is_refused("is damaged")


def places(node, path=()):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield (*path, key)
            yield from places(node[key], (*path, key))


@pytest.mark.parametrize("name", ["variable", "transitions"])
def test_nonsense_anywhere_in_a_manifest_is_refused_or_harmless(save, name):
    saved, numbers = save(name), random.Random(1)
    data = state(saved.handle)[2:]
    nonsense = [None, -1, 2**40, 10**400, 0.5, float("nan"), "x", [], [[1]], {}, {"dict": 1}, True]
    refused = 0
    for *parents, key in places(saved.manifest):
        for value in numbers.sample(nonsense, 3):
            node = changed = copy.deepcopy(saved.manifest)
            for parent in parents:
                node = node[parent]
            node[key] = value
            write_manifest(saved.path, changed)
            try:
                saved.handle.load(saved.path)
            except CheckpointError as error:
                assert str(saved.path) in str(error)
                refused += 1
            else:
                assert state(saved.handle)[2:] == data
    assert refused > 300


@pytest.mark.parametrize(
    ("name", "field", "value", "fault"),
    [
        ("fixed", "key", 5, "same key"),
        ("fixed", "priority", np.nan, "not finite"),
        ("fixed", "times_sampled", 1000, "counters lack"),
        ("variable", "tie_rank", 2**64 - 1, "out of range"),
        ("fixed", "form", 2, "no data"),
        ("fixed", "form", 5, "unknown"),
        ("transitions", "step", 2**32 - 1, "past the steps"),
        ("transitions", "step", 3, "same row"),
        ("transitions", "next", 0, "later row"),
        ("transitions", "next", 2**31 - 1, "later row"),
        ("transitions", "next", 9, "same row"),
        ("transitions", "previous", 5, "earlier row"),
        ("transitions", "ending", 3, "unknown"),
        ("transitions", "episode", 2**31, "out of range"),
        ("episodes", "length", 0, "length"),
    ],
)
def test_items_that_make_no_sense_are_refused_despite_their_checksums(
    save, name, field, value, fault
):
    saved = save(name)
    numbers = checkpoint.Checkpoint(saved.path).table().field(field).copy()
    numbers[:2] = value
    entry = write_list(f"{saved.path}/{saved.manifest['data']}/spoiled.npy", numbers)
    saved.table["steps" if field in saved.table["steps"] else "fields"][field] = entry
    write_manifest(saved.path, saved.manifest)
    saved.is_refused("spoiled.npy", fault)


@pytest.mark.parametrize("count", [0, -1, 2**62])
def test_ranges_of_the_wrong_length_are_refused(save, count):
    saved = save("queue")
    file = saved.rewrite(saved.table["fields"]["key"], lambda ranges: ranges[:, 1].fill(count))
    saved.is_refused(file, "add up")


@pytest.mark.parametrize(
    ("leaf", "role", "value"),
    [
        ("tokens", "shapes", -2),
        ("tokens", "shapes", 2),
        ("chunks", "shapes", 2**62),
        ("text", "lengths", -1),
        ("text", "lengths", 2**62),
        ("text", "values", 0xFF),
    ],
)
def test_variable_leaves_that_overrun_or_are_no_text_are_refused(save, leaf, role, value):
    saved = save("variable")
    number = saved.table["leaves"].index({"path": [leaf]})
    entry = saved_columns(saved.manifest)[f"leaf{number}"][role]
    saved.is_refused(saved.rewrite(entry, lambda array: array.fill(value)))


@pytest.mark.parametrize("part", [slice(0, 4), slice(4, 20), "sizes"])
def test_an_item_that_describes_itself_wrongly_is_refused(save, part):
    def spoil(data):
        sizes = -(-(4 + int(data[:4].view("<u4")[0])) // 16) * 16
        data[slice(sizes, sizes + 4) if part == "sizes" else part] = 0x7F

    saved = save("described")
    entry = saved_columns(saved.manifest)["described"]["values"]
    saved.is_refused(saved.rewrite(entry, spoil), "item 0")


def test_a_later_format_and_other_files_are_told_from_damage(save, tmp_path):
    saved = save("fixed")
    write_manifest(saved.path, saved.manifest | {"version": 4})
    saved.is_refused("version 4", "upgrade")
    saved.files[0].write_text('{"name": "an app"}')
    saved.is_refused("not the manifest")
    saved.files[0].write_text("[" * 100_000)
    saved.is_refused("not JSON")
    os.truncate(saved.files[0], 1 << 40)
    saved.is_refused("limit")
    for path, fault in ((tmp_path / "typo", "does not exist"), (saved.files[1], "not a folder")):
        with pytest.raises(CheckpointError, match=f"{re.escape(str(path))}.*{fault}"):
            checkpoint.Checkpoint(path)
