"""`compress=`: what is read is what was written, in less memory."""

import multiprocessing
import threading

import numpy as np
import pytest
from core_support import in_thread
from hypothesis import given, settings
from hypothesis import strategies as st
from pixel_scenes import SHAPE, frame, frames
from support import NUMBER, ROOT, audit, make_table, run_python, usage, with_own_mounts

import shmreplay
from shmreplay import Episodes, Server, Spec, Table, Transitions, Windows, storage
from shmreplay.data.compression import decode_stored

PIXELS = Spec(SHAPE, "uint8")
ITEM = {"pixels": PIXELS, "number": NUMBER}
VARYING = {"pixels": Spec((None, *SHAPE), "uint8"), "number": NUMBER, "note": Spec((), str)}
MIXED = {
    "small": Spec((3,), "float32"),
    "floats": Spec((300,), "float64"),
    "pixels": PIXELS,
    "series": Spec((None,), "float32"),
}


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    def table(name, signature, **changes):
        return make_table(name, signature, **({"max_size": 3000, "compress": True} | changes))

    step = {"observation": PIXELS, "action": NUMBER}
    stacks = Transitions(2, frame_stack=3, frame_padding="zero")
    tables = [
        table("plain", ITEM),
        table("small", ITEM, max_size=300),
        table("mixed", MIXED),
        table("memmap", ITEM, storage=storage.Memmap(tmp_path_factory.mktemp("memmap"))),
        table("inferred", "infer", compress=["pixels"]),
        table("varying", VARYING),
        table("unsigned", None),
        table("listed", MIXED | {"other": Spec((None,), "uint8")}, compress=["small", "series"]),
        table("noise", Spec((1024,), "uint8")),
        table("vectors", Spec((17,), "float32")),
        table("windows", ITEM, items=Windows(4, 3, pad=True)),
        table("episodes", ITEM, items=Episodes()),
        table("transitions", step, items=stacks),
        table("plain transitions", step, items=stacks, compress=False),
        Table.queue("queue", 10, signature=ITEM, compress=True),
    ]
    with Server(tables) as running:
        yield running


def items(numbers, **options):
    return {"pixels": frames(numbers, **options), "number": np.asarray(numbers)}


def assert_as_written(data, **options):
    np.testing.assert_array_equal(data["pixels"], frames(data["number"], **options))


@pytest.mark.parametrize("name", ["plain", "memmap", "inferred"])
def test_every_call_gives_what_was_written(empty, name):
    table = empty(name)
    keys = table.extend(items(range(600)))
    table.insert({"pixels": frame(600), "number": 600})
    with table.reserve() as item:
        assert not item["pixels"].any()
        item["pixels"][:] = frame(601)
        item["number"][...] = 601
    assert not item["pixels"].flags.writeable

    everything = table.get(table.keys()).data
    assert everything["number"].tolist() == list(range(602))
    assert_as_written(everything)
    assert_as_written(table.sample(2000).data)
    assert_as_written(next(table.batches(50)).data)
    assert_as_written(table.sample(8, out=items([0] * 8)).data)
    for sample in table.borrow(5):
        assert_as_written(sample.data)
        assert not sample.data["pixels"].flags.writeable
    assert table.info.compression_ratio > 8
    table.delete(keys)
    assert audit(table) == []


def values(rng, kind, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    noise = rng.integers(0, 256, size, np.uint8)
    if kind == "zeros":
        noise[:] = 0
    elif kind == "sparse":
        noise[rng.random(size) < 0.97] = 0
    elif kind == "magic":  # starts as a dictionary in zstd's own format does
        noise = np.resize(np.frombuffer(b"\x37\xa4\x30\xec" + bytes(range(199)), np.uint8), size)
    return noise.view(dtype).reshape(shape)


@settings(max_examples=15)
@given(
    st.integers(0, 2**32),
    st.lists(
        st.tuples(st.sampled_from(["noise", "zeros", "sparse", "magic"]), st.integers(1, 90)),
        min_size=1,
        max_size=4,
    ),
)
def test_any_bits_come_back_exactly(shared_server, seed, scenes):
    table = shared_server.attach("mixed")
    table.reset()
    rng = np.random.default_rng(seed)
    written = []
    for kind, count in scenes:
        scene = {
            name: values(rng, kind, [size or rng.integers(900) for size in spec.shape], spec.dtype)
            for name, spec in MIXED.items()
        }
        for _ in range(count):
            scene = {name: leaf.copy() for name, leaf in scene.items()}
            scene["pixels"][rng.integers(SHAPE[0])] = rng.integers(256)
            scene["floats"][rng.integers(300)] = rng.choice([np.nan, -0.0, np.inf, rng.random()])
            written.append(scene)
            table.insert(scene)
    data = table.get(table.keys()).data
    for name in MIXED:
        assert [leaf.tobytes() for leaf in data[name]] == [one[name].tobytes() for one in written]
    assert audit(table) == []


def test_dictionaries_follow_the_scenes_and_go_with_their_last_user(empty):
    table = empty("small")
    for scene in range(4):
        table.extend(items(range(1000 * scene, 1000 * scene + 1000)))
        assert table.info.compression_ratio > 10  # a frame alone is noise
        assert 0 < usage(table)["dictionary_bytes"] < 20 * frame(0).nbytes
        assert_as_written(table.get(table.keys()).data)
    (held,) = table.borrow(1)
    table.reset()
    assert_as_written(held.data)
    del held
    assert usage(table)["arena_live_bytes"] == 0
    assert table.info.compression_ratio == 1


def test_a_writer_brings_its_dictionary_back_to_a_drained_queue(empty):
    queue = empty("queue")
    for number in range(200):
        queue.insert({"pixels": frame(number), "number": number})
        assert_as_written(queue.sample(1).data)
    assert usage(queue)["arena_live_bytes"] == 0
    queue.insert({"pixels": frame(200), "number": 200})
    assert usage(queue)["dictionary_bytes"] > 0


def test_a_write_that_the_limiter_admits_bit_by_bit(empty):
    queue = empty("queue")
    writing = in_thread(queue.extend, items(range(600)))
    batches = queue.batches(3, timeout=30)
    read = [next(batches).data for _ in range(200)]
    writing.result(30)
    assert np.concatenate([data["number"] for data in read]).tolist() == list(range(600))
    for data in read:
        assert_as_written(data)


def test_noise_costs_little_more_than_its_size(empty):
    table = empty("noise")
    noise = np.random.default_rng(0).integers(0, 256, (2000, 1024), np.uint8)
    keys = table.extend(noise)
    core = table._attached().core
    block_headers = 32 * len(noise)
    assert usage(table)["arena_live_bytes"] + block_headers <= len(noise) * (1024 * 1.02 + 64)
    assert core.usage()["dictionary_bytes"] == 0
    np.testing.assert_array_equal(table.get(keys).data, noise)


def test_small_leaves_stay_in_their_rows(empty):
    table = empty("vectors")
    table.extend(np.zeros((100, 17)))
    assert usage(table)["arena_live_bytes"] == 0
    assert table.info.compression_ratio == 1


def test_a_list_takes_its_fields_at_any_size_and_no_others(empty):
    table = empty("listed")
    blank = {name: np.zeros([size or 200 for size in spec.shape]) for name, spec in MIXED.items()}
    table.insert(blank | {"pixels": frame(0), "other": np.zeros(5000, np.uint8)})
    found = usage(table)
    assert found["row_bytes"] >= 300 * 8 + frame(0).nbytes
    assert 5000 < found["arena_live_bytes"] < 5000 + 200
    data = table.sample(1).data
    assert data["series"][0].tolist() == [0] * 200
    assert data["small"].tolist() == [[0, 0, 0]]


@pytest.mark.parametrize("name", ["varying", "unsigned"])
def test_leaves_of_varying_size(empty, name):
    table = empty(name)
    for number in range(900):
        pixels = frames([number] * 3)[: number % 4]
        table.insert({"pixels": pixels, "number": np.int64(number), "note": f"é{number}"})
    for sample in table.borrow(200):
        number = int(sample.data["number"])
        np.testing.assert_array_equal(sample.data["pixels"], frames([number] * 3)[: number % 4])
        assert sample.data["note"] == f"é{number}"
        assert not sample.data["pixels"].flags.writeable
    data = table.get(table.keys()[-1:]).data
    pixels = data[0]["pixels"] if name == "unsigned" else data["pixels"][0]
    np.testing.assert_array_equal(pixels, frames([899] * 3))
    assert table.info.compression_ratio > 5


def test_reverbs_writers_compress_what_fits_and_what_does_not(shared_server, empty):
    unsigned, signed = empty("unsigned"), empty("plain")
    client = shmreplay.Client(shared_server.name)
    with client.trajectory_writer(2) as writer:
        for number in range(900):
            writer.append({"pixels": frame(number), "number": np.int64(number)})
            newest = {name: column[-1] for name, column in writer.history.items()}
            writer.create_item("plain", 1.0, newest)
            if number:
                pair = {name: column[-2:] for name, column in writer.history.items()}
                writer.create_item("unsigned", 1.0, pair)
    assert_as_written(signed.sample(50).data)
    for item in unsigned.sample(50).data:
        assert_as_written(item)
    assert min(signed.info.compression_ratio, unsigned.info.compression_ratio) > 4

    signed.reset()
    with client.trajectory_writer(1, validate_items=False) as writer:
        writer.append(np.zeros(5000, np.uint8))
        writer.create_item("plain", 1.0, writer.history[-1])
    (sample,) = client.sample("plain", emit_timesteps=False)
    assert sample.data[0].tolist() == [0] * 5000
    assert usage(signed)["arena_live_bytes"] < 500


def test_windows_and_episodes(empty):
    windows, episodes = empty("windows"), empty("episodes")
    for table in (windows, episodes):
        with table.stream(2) as stream:
            for start in range(0, 300, 60):
                numbers = np.arange(start, start + 60).reshape(30, 2)
                stream.extend(items(numbers[:-1]))
                stream.append(items(numbers[-1]), where=[True, False])
                stream.end_episode()
        assert table.info.compression_ratio > 3
    steps, mask = windows.get(windows.keys()).data
    assert not mask.all()
    assert not steps["pixels"][~mask].any()
    assert_as_written({name: leaf[mask] for name, leaf in steps.items()})
    data = episodes.get(episodes.keys()).data
    assert [len(numbers) for numbers in data["number"]] == [30, 29] * 5
    for pixels, numbers in zip(data["pixels"], data["number"], strict=True):
        assert_as_written({"pixels": pixels, "number": numbers})


@pytest.mark.parametrize("autoreset", ["next_step", "same_step"])
def test_transitions_equal_those_of_a_table_that_does_not_compress(empty, autoreset):
    compressed, plain = empty("transitions"), empty("plain transitions")
    for table in (compressed, plain):
        rng = np.random.default_rng(0)
        with table.stream(3, autoreset=autoreset) as stream:
            stream.start(frames(range(3)))
            for step in range(1, 150):
                numbers = 6 * step + np.arange(3)
                ends = rng.random(3) < 0.1
                final = {"final_observation": frames(numbers + 3)} if "same" in autoreset else {}
                stream.step(numbers, rng.random(3), frames(numbers), ends, ends & False, **final)
    expected = plain.get(plain.keys()).data
    for name, leaf in compressed.get(compressed.keys()).data.items():
        np.testing.assert_array_equal(leaf, expected[name])
    assert compressed.info.compression_ratio > 3


def write_scenes(table, first):
    for number in range(first, first + 700):
        table.insert({"pixels": frame(number, 350), "number": number})


def test_forked_and_threaded_writers_beside_a_reader(empty):
    table = empty("small")
    table.extend(items(range(350), frames_in_a_scene=350))  # so the children inherit a dictionary
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=write_scenes, args=[table, first]) for first in (0, 700)]
    threads = [threading.Thread(target=write_scenes, args=[table, first]) for first in (0, 1400)]
    for writer in children + threads:
        writer.start()
    while any(writer.is_alive() for writer in children + threads):
        assert_as_written(table.sample(20).data, frames_in_a_scene=350)
    assert [child.exitcode for child in children] == [0, 0]
    assert table.info.num_inserted == 350 + 4 * 700
    assert audit(table) == []


def test_stored_blobs_follow_their_documented_format(empty):
    """Reads them with nothing but zstandard's own Python calls."""
    import zstandard

    def parts_of(blob):
        blob = bytearray(blob)

        def number():
            length = next(place for place, byte in enumerate(blob, 1) if byte < 128)
            value = sum((byte & 127) << 7 * place for place, byte in enumerate(blob[:length]))
            del blob[:length]
            return value

        number(), number()
        while blob:
            raw_size, size = number(), number()
            yield raw_size, bytes(blob[:size])
            del blob[:size]

    table = empty("plain")
    keys = table.extend(items(range(400)))
    core = table._attached().core
    pinned = core.look_up(keys[-1:], None)
    stored, _, (dictionary_id,) = core.stored_blobs(pinned.rows())
    assert dictionary_id
    ((_, content),) = parts_of(core.dictionary_of(pinned.rows()[0]))
    dictionary = zstandard.ZstdCompressionDict(content, zstandard.DICT_TYPE_RAWCONTENT)
    ((_, compressed),) = parts_of(stored)
    assert zstandard.ZstdDecompressor(dictionary).decompress(compressed) == frame(399).tobytes()


def test_damaged_blobs_are_refused_or_decode_to_something_of_the_right_size(empty):
    table = empty("plain")
    keys = table.extend(items(range(400)))
    attachment = table._attached()
    pinned = attachment.core.look_up(keys[-1:], None)
    stored, lengths, ids = attachment.core.stored_blobs(pinned.rows())
    dictionaries = {int(ids[0]): attachment.core.dictionary_of(pinned.rows()[0])}
    row = attachment.format.row
    ((pixels,),), _ = decode_stored(row, stored, lengths, ids, dictionaries)
    np.testing.assert_array_equal(pixels, frame(399))

    refusals = 0
    for place in range(len(stored)):
        for flipped in (1, 128, 255):
            damaged = stored.copy()
            damaged[place] ^= flipped
            try:
                (pixels,), _ = decode_stored(row, damaged, lengths, ids, dictionaries)
                assert pixels.shape == (1, *SHAPE)
            except ValueError:
                refusals += 1
        with pytest.raises(ValueError, match="damaged"):
            decode_stored(row, stored[: place or 1], [place or 1], ids, dictionaries)
    assert refusals > len(stored)
    with pytest.raises(ValueError, match="dictionary is missing"):
        decode_stored(row, stored, lengths, ids, {})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"compress": ["pixel"]}, r"compress names 'pixel'.*\['number', 'pixels'\]"),
        ({"compress": ["pixels"], "mutable": ["pixels"]}, "both compressed and mutable"),
        ({"compress": ["note"], "signature": VARYING}, "compress takes numbers"),
        ({"compress": ["pixels"], "signature": None}, "needs one"),
        ({"compress": 3}, "must list fields"),
    ],
)
def test_what_cannot_be_compressed_is_refused_when_the_table_is_declared(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_table(**({"signature": ITEM} | arguments))


def test_a_table_that_fits_only_compressed_starts_and_the_import_loads_no_codec():
    code = """
        import sys
        import numpy as np
        import pytest
        import shmreplay as sr
        assert "zstandard" not in sys.modules

        table = sr.Table.queue("frames", 20_000, signature=sr.Spec((84, 84), "uint8"))
        with pytest.raises(sr.OutOfSpaceError):
            sr.Server([table])
        with sr.Server([table.replace(compress=True)]) as shared_server:
            frames = shared_server.attach("frames")
            frames.extend(np.zeros((10_000, 84, 84), np.uint8))
            noise = np.random.default_rng(0).integers(0, 256, (5_000, 84, 84), np.uint8)
            with pytest.raises(sr.OutOfSpaceError) as refusal:
                frames.extend(noise)
            kept = refusal.value.keys
            assert len(frames) == 10_000 + len(kept)
            assert (frames.get(kept).data == noise[: len(kept)]).all()
            assert frames._attached().core.audit(30) == []
    """
    run_python(code, prefix=with_own_mounts(**{"/dev/shm": "32m"}))


@pytest.mark.parametrize(
    "damage",
    [
        "sys.modules['zstandard.backend_cffi'] = None",
        "import zstandard.backend_cffi as backend; del backend.lib",
    ],
)
def test_a_zstandard_that_hides_libzstd_is_named_with_the_remedy(damage):
    code = f"""
        import sys
        import pytest
        import shmreplay as sr
        {damage}
        table = sr.Table.queue("frames", 10, signature=sr.Spec((84, 84), "uint8"))
        with pytest.raises(ImportError, match="pip install 'zstandard") as raised:
            sr.Server([table.replace(compress=True)])
        print(str(raised.value).split("'")[-2])
    """
    assert f'"{run_python(code).stdout.strip()}"' in (ROOT / "pyproject.toml").read_text()
