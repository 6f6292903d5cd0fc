import pickle

import numpy as np
import pytest
from camera_frames import FRAME, SHAPE, file_of, frame, frames, lossy
from numpy.testing import assert_array_equal
from support import NUMBER, audit, make_table, run_python, usage

import shmreplay
from shmreplay import At, Episodes, Jpeg, Spec, Table, Transitions, Windows, _core, storage

ITEM = {"front": FRAME, "n": NUMBER}
STEP = {"observation": FRAME, "action": NUMBER}
FRONT, OBSERVED = {"front": Jpeg()}, {"observation": Jpeg()}


def items(count):
    return {"front": frames(range(count)), "n": np.arange(count)}


@pytest.mark.parametrize("quality", [1, 50, 90, 100])
def test_a_frame_reads_back_as_pillow_would_have_it(local_table, quality):
    table = local_table(signature=ITEM, compress={"front": Jpeg(quality)})
    table.insert({"front": frame(9), "n": 9})
    table.extend(items(9))
    data = table.sample(64).data
    assert_array_equal(data["front"], lossy(frames(data["n"]), quality), strict=True)
    assert audit(table) == []


@pytest.mark.parametrize(
    ("shape", "layout", "channel_axis"),
    [
        ((33, 47), None, None),
        ((33, 47, 1), None, -1),
        ((1, 33, 47), None, -3),
        ((3, 33, 47), None, -3),
        ((33, 47, 3), "hwc", -1),
        ((4, 33, 47), None, None),
        ((2, 2, 33, 47, 3), None, -1),
        ((2, 3, 33, 47), None, -3),
        ((3, 900, 3), "chw", -3),
        ((3, 900, 3), "hwc", -1),
    ],
)
def test_each_layout_is_encoded_frame_by_frame(local_table, shape, layout, channel_axis):
    table = local_table(signature=Spec(shape, "uint8"), compress={"": Jpeg(layout=layout)})
    given = frame(1, shape)
    [found] = table.get([table.insert(given)]).data
    if channel_axis:
        given, found = (np.moveaxis(each, channel_axis, -1) for each in (given, found))
    assert_array_equal(found, lossy(given, axes=3 if channel_axis else 2), strict=True)


def test_a_table_takes_the_memory_of_its_files(local_table):
    table = local_table(signature=ITEM, compress=FRONT)
    table.extend(items(50))
    files = sum(len(file_of(frame(number))) for number in range(50))
    assert files < usage(table)["compressed_stored_bytes"] < files + 50 * 80
    assert table.info.compression_ratio > 3


def test_a_frame_that_jpeg_would_enlarge_is_kept_as_it_is(local_table):
    table = local_table(signature=Spec((8, 8, 3), "uint8"), compress={"": Jpeg()})
    assert_array_equal(table.get([table.insert(frame(0, (8, 8, 3)))]).data[0], frame(0, (8, 8, 3)))


def test_the_inner_field_decides_and_other_codecs_lose_nothing(local_table):
    views = {"front": FRAME, "wrist": FRAME, "mask": FRAME, "labels": FRAME}
    compress = {"": True, "note": False, "views": Jpeg(), "views.wrist": Jpeg(30)}
    compress |= {"views.mask": True, "views.labels": False}
    signature = {"views": views, "points": Spec((None,), "int32"), "note": Spec((), str)}
    table = local_table(signature=signature, compress=compress)
    for number in range(99):  # enough for a dictionary
        given = dict.fromkeys(views, frame(number % 3))
        key = table.insert({"views": given, "points": [number] * 500, "note": "seen"})
    data = table.get([key]).data
    assert_array_equal(data["views"]["front"][0], lossy(frame(2)))
    assert_array_equal(data["views"]["wrist"][0], lossy(frame(2), 30))
    assert_array_equal(data["views"]["mask"][0], frame(2))
    assert_array_equal(data["views"]["labels"][0], frame(2))
    assert data["points"][0].tolist() == [98] * 500
    assert audit(table) == []


def test_threads_give_what_one_does(local_table):
    batches = []
    for threads in (1, 4):
        _core.force_thread_count(threads)
        try:
            table = local_table(signature=ITEM, compress=FRONT)
            batches.append(table.get(np.tile(table.extend(items(80)), 2)).data["front"])
        finally:
            _core.force_thread_count(0)
    assert_array_equal(*batches)


def test_out_borrow_reserve_and_updates_beside_frames(local_table):
    table = local_table(signature=ITEM, compress=FRONT, mutable=["n"])
    with (reservation := table.reserve()) as item:
        item["front"][:] = frame(3)
    table.update([reservation.key], {"n": [7]})
    out = {"front": np.zeros((2, *SHAPE), np.uint8), "n": np.zeros(2, np.int64)}
    table.sample(2, out=out)
    assert_array_equal(out["front"], lossy(frames([3, 3])))
    assert out["n"].tolist() == [7, 7]
    assert_array_equal(table.borrow(1)[0].data["front"], lossy(frame(3)))


def test_windows_their_padding_and_views(local_table):
    windows = Windows(3, pad=True, tails=True, before=1)
    table = local_table(signature=ITEM, compress=FRONT, items=windows)
    with table.stream() as stream:
        keys = np.concatenate([stream.extend(items(4)), stream.end_episode()])
    steps, mask = table.get(keys).data
    assert_array_equal(steps["front"], lossy(frames(steps["n"])) * mask[..., None, None, None])
    seen = table.view(At("front", [-1, 0])).get(keys).data
    assert_array_equal(seen, lossy(frames([[0, 0], [0, 1], [1, 2], [2, 3]])))


def test_episodes(local_table):
    table = local_table(signature=ITEM, compress=FRONT, items=Episodes())
    with table.stream() as stream:
        stream.extend(items(5), ends=[0, 0, 0, 0, 1])
    assert_array_equal(table.sample(1).data["front"][0], lossy(frames(range(5))))


def test_a_mix_of_lossy_and_exact_tables(serve):
    server = serve(make_table("lossy", ITEM, compress=FRONT), make_table("exact", ITEM))
    tables = [server.attach("lossy"), server.attach("exact")]
    for number, table in enumerate(tables):
        table.insert({"front": frame(number), "n": number})
    data = shmreplay.mix(dict.fromkeys(tables, 1)).sample(8).data
    assert_array_equal(data["front"], np.stack([lossy(frame(0)), frame(1)])[data["n"]])


def test_transitions_with_stacks_of_frames(local_table):
    table = local_table(
        signature=STEP, compress={"": True} | OBSERVED, items=Transitions(2, frame_stack=2)
    )
    with table.stream() as stream:
        stream.start(frame(0))
        keys = np.concatenate([stream.step(n, 1, frame(n), n == 3, False) for n in (1, 2, 3)])
    data = table.get(keys).data
    assert_array_equal(data["observation"], lossy(frames([[0, 0], [0, 1], [1, 2]])))
    assert_array_equal(data["next_observation"], lossy(frames([[1, 2], [2, 3], [2, 3]])))


def stacks(pixels, axis):
    """Of [step, frame, height, width, channel], as a wrapper would stack them."""
    pixels = np.moveaxis(pixels, -1, 2) if axis == 0 else pixels
    return np.stack([np.concatenate(stack, axis) for stack in pixels])


@pytest.mark.parametrize("axis", [0, -1])
def test_stacks_that_come_joined_store_each_frame_once(local_table, axis):
    pixels = frames([[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]])
    given = stacks(pixels, axis)
    step = STEP | {"observation": Spec(given.shape[1:], "uint8")}
    stacked = Transitions(frame_stack=3, stack_axis=axis)
    table = local_table(signature=step, compress=OBSERVED, items=stacked)
    with table.stream() as stream:
        stream.start(given[0])
        keys = np.concatenate([stream.step(0, 0, stack, False, False) for stack in given[1:]])
    assert_array_equal(table.get(keys).data["next_observation"], stacks(lossy(pixels), axis)[1:])
    assert usage(table)["compressed_raw_bytes"] == 4 * frame(0).nbytes


def extend(stream, observations, next_observations, **options):
    zeros = np.zeros(np.shape(observations)[: 1 + ("where" in options)])
    return stream.extend(observations, zeros, zeros, next_observations, zeros, zeros, **options)


def test_recorded_rows_continue_an_episode_whose_latest_frame_lost_detail(local_table):
    table = local_table(signature=STEP, compress=OBSERVED, items=Transitions())
    with table.stream() as stream:
        extend(stream, frames([0, 1]), frames([1, 2]))
        extend(stream, frames([2]), frames([3]))
        extend(stream, frames([3]), frames([4]), breaks="truncate")
        with pytest.raises(ValueError, match="the latest step is neither terminated"):
            extend(stream, frames([5]), frames([6]))
    assert (table.info.current_size, table.info.num_episodes) == (4, 1)


def test_so_do_those_of_a_vector_with_a_mask(local_table):
    table = local_table(signature=STEP, compress=OBSERVED, items=Transitions())
    with table.stream(num_envs=2, autoreset="disabled") as stream:
        extend(stream, frames([[0, 10]]), frames([[1, 11]]), where=[[True, True]])
        extend(
            stream,
            frames([[1, 99], [2, 11]]),
            frames([[2, 99], [3, 12]]),
            where=np.tri(2, dtype=bool),
        )
    assert (table.info.current_size, table.info.num_episodes) == (5, 2)


def test_so_do_stacks_whose_padding_lost_nothing(local_table):
    pixels = frames([[0, 0, 0], [0, 0, 1], [0, 1, 2]])
    pixels[0, :2] = pixels[1, :1] = 0  # which this quality would turn grey
    given = stacks(pixels, -1)
    table = local_table(
        signature=STEP | {"observation": Spec(given.shape[1:], "uint8")},
        compress={"observation": Jpeg(15)},
        items=Transitions(frame_stack=3, stack_axis=-1, frame_padding="zero"),
    )
    with table.stream() as stream:
        extend(stream, given[:1], given[1:2])
        extend(stream, given[1:2], given[2:])
    assert table.info.num_episodes == 1


def test_another_process_writes_to_an_inferred_table_on_disk(server_name, serve, tmp_path):
    table = make_table(signature="infer", compress=FRONT, storage=storage.Memmap(tmp_path))
    handle = serve(table, name=server_name).attach("replay")
    handle.insert({"front": frame(0), "n": 0})
    np.save(tmp_path / "frame.npy", frame(1))
    code = """
        import sys, numpy, shmreplay
        table = shmreplay.attach(f"{sys.argv[1]}/replay")
        print(table.insert({"front": numpy.load(sys.argv[2]), "n": 1}))
    """
    key = int(run_python(code, server_name, tmp_path / "frame.npy").stdout)
    assert_array_equal(handle.get([key]).data["front"][0], lossy(frame(1)))


@pytest.mark.parametrize("items", [Windows(2), Episodes()])
def test_another_process_closes_a_stream_that_has_written_nothing(server_name, serve, items):
    serve(make_table(signature=ITEM, compress=FRONT, items=items), name=server_name)
    code = """
        import sys, shmreplay
        with shmreplay.attach(f"{sys.argv[1]}/replay").stream() as stream:
            print(stream.end_episode())
    """
    assert run_python(code, server_name).stdout == "[]\n"


def test_the_declaration_comes_back_and_pickles(open_table):
    compress = {"front": Jpeg(80, layout="hwc"), "n": False}
    table = make_table(signature=ITEM, compress=compress)
    handle = open_table(signature=ITEM, compress=compress)
    for same in (table, table.replace(max_size=5), pickle.loads(pickle.dumps(table)), handle.table):
        assert same.compress == compress
        assert "Jpeg(quality=80, layout='hwc')" in repr(same)
    assert Table.queue("q", 1, signature=ITEM, compress={"front": False}).compress is False


@pytest.mark.parametrize(
    ("spec", "layout", "message"),
    [
        (Spec((32, 32, 3), "float32"), None, "uint8 pictures of fixed size"),
        (Spec((None, 32, 3), "uint8"), None, "uint8 pictures of fixed size"),
        (Spec((3000,), "uint8"), None, "uint8 pictures of fixed size"),
        (Spec((32, 32, 4), "uint8"), None, "1 or 3 channels, not 4"),
        (Spec((32, 32, 9), "uint8"), None, "frame_stack and stack_axis"),
        (Spec((32, 32, 3), "uint8"), "chw", "as 'chw' it has 32 channels"),
        (Spec((3, 32, 3), "uint8"), None, "pass layout="),
        (Spec((0, 32, 32, 3), "uint8"), None, "from 1 to 65,500"),
        (Spec((8, 65501), "uint8"), None, "from 1 to 65,500"),
    ],
)
def test_a_leaf_that_is_no_picture_is_refused_by_name(spec, layout, message):
    with pytest.raises(ValueError, match=f"Jpeg cannot take .*front.*{message}"):
        make_table(signature={"front": spec}, compress={"front": Jpeg(layout=layout)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compress": Jpeg()}, "name the fields that may lose detail"),
        ({"compress": {"front": Jpeg}}, "True, False or a Jpeg"),
        ({"compress": {"front": 90}}, "True, False or a Jpeg"),
        ({"compress": {"front": {"quality": 90}}}, "True, False or a Jpeg"),
        ({"compress": {"back": Jpeg()}}, "compress names 'back'"),
        ({"compress": {"": Jpeg()}}, "Jpeg cannot take .*n"),
        ({"compress": FRONT, "mutable": "front"}, "both compressed and mutable"),
        ({"compress": FRONT, "signature": None}, "the table needs one"),
    ],
)
def test_a_declaration_that_cannot_work_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_table(**({"signature": ITEM} | options))


@pytest.mark.parametrize("quality", [0, 101, 0.9, True, "90", None])
def test_a_bad_quality_is_refused(quality):
    with pytest.raises((TypeError, ValueError), match="quality must be"):
        Jpeg(quality)


def test_a_bad_layout_is_refused():
    with pytest.raises(ValueError, match="layout must be 'hwc', 'chw' or None"):
        Jpeg(layout="bgr")


def test_a_pillow_without_the_library_is_named():
    code = """
        import PIL.features, shmreplay
        PIL.features.version_codec = lambda name: "9.0"
        frame = shmreplay.Spec((9, 9), "uint8")
        try:
            shmreplay.Table.queue("q", 1, signature=frame, compress={"": shmreplay.Jpeg()})
        except ImportError as error:
            print(error)
    """
    assert "libjpeg-turbo of Pillow" in run_python(code).stdout
