import numpy as np
import pytest
from camera_frames import FRAME, frames, lossy
from cli_support import error_of, run, run_json
from PIL import Image
from support import make_table

from shmreplay import Jpeg, Windows
from shmreplay.cli import config

COMPRESS = {"views": Jpeg(80), "views.depth": True, "views.mask": False}
VIEWS = ("front", "depth", "mask")
FILE = """
[tables.replay]
type = "queue"
max_size = 10
signature.views = { front = "uint8[40, 56, 3]", wrist = "uint8[3, 56, 3]", depth = "uint16[9]" }
[tables.replay.compress]
"""


@pytest.fixture
def target(serve):
    signature = {"views": dict.fromkeys(VIEWS, FRAME)}
    server = serve(make_table(signature=signature, compress=COMPRESS, items=Windows(1)))
    with server.attach("replay").stream() as stream:
        stream.extend({"views": dict.fromkeys(VIEWS, frames(range(3)))})
    return f"{server.name}/replay"


def test_the_commands_name_each_fields_codec(target):
    assert "to 1: views (JPEG 80), views.depth, views.mask (raw)" in run("info", target)
    assert 'compress="views (JPEG 80),views.depth,views.mask (raw)"' in run("metrics", target)
    codecs = run_json("info", target)["compress"]
    assert codecs == COMPRESS | {"views": {"type": "jpeg", "quality": 80, "layout": None}}


@pytest.mark.parametrize("is_saved", [False, True])
def test_export_and_peek_give_the_decoded_frames(target, tmp_path, is_saved):
    if is_saved:
        run("save", target, target := tmp_path / "saved")
    expected = lossy(frames(range(3)), 80)
    for flags in ([], ["--episodes"]):
        run("export", target, tmp_path / "out.npz", "--force", *flags)
        with np.load(tmp_path / "out.npz") as arrays:
            assert np.array_equal(arrays["data.views.front"].squeeze(), expected)
    assert "Drew 3 frames" in run("peek", target, "-n", 1, "--png", tmp_path / "out.png")
    assert expected[2, 0].repeat(2, 0).tobytes() in Image.open(tmp_path / "out.png").tobytes()


def test_the_file_gives_codecs_under_quoted_or_bare_paths(tmp_path):
    codecs = """
        "views.front" = "jpeg"
        views.wrist = { type = "jpeg", quality = 75, layout = "chw" }
        views.depth = true
    """
    (tmp_path / "server.toml").write_text(FILE + codecs)
    [table] = config.read(tmp_path / "server.toml")["tables"]
    wrist = Jpeg(75, layout="chw")
    assert table.compress == {"views.front": Jpeg(), "views.wrist": wrist, "views.depth": True}


@pytest.mark.parametrize(
    ("codec", "message"),
    [
        ('"jpg"', "compress.views.front: unknown type 'jpg'; did you mean 'jpeg'?"),
        ("90", "needs a type, which is one of jpeg"),
        ("{ quality = 90 }", "needs a type, which is one of jpeg"),
        ('{ type = "jpeg", quality = 0 }', "quality must be from 1 to 100"),
        ('{ type = "jpeg", qualty = 9 }', "did you mean 'quality'?"),
    ],
)
def test_a_bad_codec_in_the_file_is_named(tmp_path, codec, message):
    (tmp_path / "server.toml").write_text(f"{FILE}views.front = {codec}")
    assert message in error_of("serve", tmp_path / "server.toml", "--check")
