"""`jaxenc decode`, of datasets and of .npy files."""

import io
import os
from pathlib import Path

import av
import numpy as np
import pytest
from made_up import write_dataset
from making import clip, noise, npy, png, saved, tar_bytes, write
from PIL import Image, ImageFont
from sheets import place_of, rows_of

import jaxenc
from jaxenc.dataset import reader
from jaxenc.inspect import decode, files, npy_codes, sheet, tiles


@pytest.fixture(scope="module")
def tiny():
    return jaxenc.load_tokenizer("tiny")


@pytest.fixture
def compiled_once(tiny, monkeypatch):
    monkeypatch.setattr(decode, "load_tokenizer", lambda *_, **__: tiny)
    monkeypatch.setattr(reader.Dataset, "tokenizer", lambda *_, **__: tiny)


def pictures(folder="png"):
    return {path.stem: np.asarray(Image.open(path)) for path in sorted(Path(folder).iterdir())}


def played(file):
    with av.open(file) as container:
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        return frames, float(container.streams.video[0].average_rate)


def test_images_with_a_limit_and_a_grid(cli, images, tiny):
    cli("decode", f"--input={images}", "--output=png", "--limit=5", "--grid=new/grid.png")
    wanted = {f"{n:06d}": tiny.decode(jaxenc.open_dataset(images)[n]["image_codes"]) for n in range(5)}
    np.testing.assert_equal(pictures(), wanted)
    places = [place_of(picture, "new/grid.png") for picture in wanted.values()]
    assert places == sorted(places)
    assert rows_of("new/grid.png")[4] == ["4: 0004", "caption é 4", "image", "mask, from 0 to 15"]


def test_clips_frame_by_frame(cli, clips, tiny, compiled_once):
    cli("decode", f"--input={clips}", "--output=png", "--limit=2")
    frames = [tiny.decode(record["video_codes"]) for record in jaxenc.open_dataset(clips)][:2]
    wanted = {f"{n:06d}_frame{i:03d}": frame for n, clip in enumerate(frames) for i, frame in enumerate(clip)}
    np.testing.assert_equal(pictures(), wanted)


def test_clips_as_playable_files(cli, clips, images, tiny, compiled_once):
    flags = (f"--input={clips}", "--output=out", "--clip_format=mp4")
    assert "play at --fps=16" in cli("decode", *flags).err
    assert "wrote 3 clips as MP4" in cli("decode", *flags, "--fps=29.97").err
    for number, record in enumerate(jaxenc.open_dataset(clips)):
        frames, rate = played(f"out/{number:06d}.mp4")
        wanted = tiny.decode(record["video_codes"])
        assert (frames.shape, rate) == (wanted.shape, pytest.approx(29.97))
        assert np.abs(frames.mean(-1) - wanted.mean(-1)).mean() < 4
    write({"out/000001.mp4": clip([0])})
    assert "already holds other files (000001.mp4)" in cli("decode", *flags, exit=2).err
    assert (
        "no effect"
        in cli("decode", f"--input={images}", "--output=png", "--clip_format=mp4", "--limit=1").err
    )


def test_a_movie_keeps_its_colours_and_may_have_odd_sides():
    colours = np.array([[200, 30, 30], [30, 200, 30], [0, 0, 0], [255, 255, 255]], np.uint8)
    frames, _ = played(io.BytesIO(files.mp4(np.broadcast_to(colours[:, None, None], (4, 15, 21, 3)), 8)))
    assert frames.shape == (4, 16, 22, 3)
    assert np.abs(frames.astype(int) - colours[:, None, None]).max() <= 4


def test_a_video_models_clip_is_decoded_whole_at_its_own_rate(cli, tmp_path, monkeypatch):
    class Causal:
        def decode_video(self, moments, **_):
            return np.zeros((1 + 4 * (len(moments) - 1), 16, 16, 3), np.uint8)

    rows = [{"key": "a", "fps": 12.5, "video_moments": np.zeros((3, 2, 2, 4), np.float16)}]
    roles = {"video_moments": ("moments", "time", "height", "width", "channel")}
    path = write_dataset(tmp_path / "codes", rows, 1, roles, model={"kind": "kl"})
    monkeypatch.setattr(reader.Dataset, "tokenizer", lambda *_, **__: Causal())
    cli("decode", f"--input={path}", "--output=out", "--clip_format=mp4")
    frames, rate = played("out/000000.mp4")
    assert (len(frames), rate) == (9, 12.5)


def test_a_sheet_shows_pictures_of_mixed_sizes_whole(tmp_path):
    sizes = np.random.default_rng(0).integers(1, 40, (30, 2)).repeat(2, axis=0)
    drawn = [noise(n, *size) for n, size in enumerate(sizes + 3)]
    rows = [
        sheet.Row("key", None, [tiles.Tile(one, "") for one in drawn[n : n + 2]]) for n in range(0, 60, 2)
    ]
    (tmp_path / "s.png").write_bytes(sheet.sheet_png(rows))
    tops = [place_of(picture, tmp_path / "s.png")[0] for picture in drawn]
    assert tops[::2] == tops[1::2]
    width, height = Image.open(tmp_path / "s.png").size
    assert 0.5 < height / width < 2


def test_a_records_pictures_masks_and_maps_share_a_row(cli, pixels):
    ids, depth = noise(3)[..., 0] // 64, np.linspace(2, 9, 256, dtype=np.float32).reshape(16, 16)
    members = {"before.png": png(0), "after.png": png(1), "mask.png": saved(ids), "depth.npy": npy(depth)}
    members |= {"flow.npy": npy(np.ones((16, 16, 2), np.float16)), "txt": "see https://me:pw@a.test/b?sig=1"}
    write(
        {"in/0.tar": tar_bytes({f"{key}.{name}": data for key in "klmn" for name, data in members.items()})}
    )
    pixels("in", "--mask_fields=depth,flow", "--rename=caption=words")
    cli("decode", "--input=out", "--grid=s.png", "--limit=1")
    ((title, caption, *labels),) = rows_of("s.png")
    assert (title, caption) == ("0: k", "see https://a.test/b")
    assert sorted(labels) == [
        "after",
        "before",
        "depth, from 2 to 9",
        "flow, from 1 to 1",
        "mask, from 0 to 3",
    ]
    colours = np.array([tiles._colour_of(n) for n in range(4)], np.uint8)
    greys = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(3, 2)
    assert len({place_of(one, "s.png")[0] for one in (noise(0), noise(1), colours[ids], greys)}) == 1
    assert len(np.unique(colours, axis=0)) == 4


@pytest.mark.parametrize("has_fonts", [True, False])
def test_any_caption_can_be_drawn(tmp_path, monkeypatch, has_fonts):
    if not has_fonts:
        monkeypatch.setattr(sheet, "_fonts", lambda: [ImageFont.load_default(13)])
        assert sheet.Text.wrapped("猫 \0", 200, 1).lines == ["\\u732b \\x00"]
    captions = [
        "猫が座っている",
        "قطة кошка 🐈",
        "a\0b\ud800\x1b",
        "word " * 9999,
        "x" * 9999,
        {"a": [1]},
        b"\xff",
        0,
    ]
    rows = [sheet.Row(str(caption), caption, [tiles.Tile(noise(0), "画像")]) for caption in captions]
    (tmp_path / "s.png").write_bytes(sheet.sheet_png(rows))
    assert rows_of(tmp_path / "s.png")[0] == ["猫が座っている", "猫が座っている", "画像"]
    assert max(Image.open(tmp_path / "s.png").size) < 1000
    for caption in (captions[3], captions[4], "i" * 60 + "W" * 99):
        lines, font = sheet.Text.wrapped(caption, 200, 2)
        assert len(lines[0]) > 9 and lines[-1].endswith("...") and max(map(font.getlength, lines)) <= 200


def test_an_output_that_names_an_mp4_file_is_one(cli, pixels, views):
    write({"in/a.mkv": clip([40, 120, 200]), "in/b.mkv": clip([9, 9, 9]), "mine.mp4": "mine"})
    pixels("in", "--frames=3", "--views=mirror")
    before = sorted(os.listdir())
    causes = {
        "--output=x.mp4": "Add --limit=1",
        "--output=mine.mp4 --limit=1": "jaxenc didn't make it",
        "--output=x.gif": "looks like a file",
        "--output=x.png": "--grid=NAME.png",
        f"--output=x.mp4 --input={views}": "is a still",
    }
    for flags, cause in causes.items():
        assert cause in cli("decode", "--input=out", *flags.split(), exit=2).err
    assert sorted(os.listdir()) == before
    for _ in range(2):
        assert (
            "wrote 1 clip as MP4"
            in cli("decode", "--input=out", "--output=x.mp4", "--limit=1", "--fps=5").err
        )
    frames, rate = played("x.mp4")
    assert (frames.shape, rate) == ((3, 16, 32, 3), 5)
    np.testing.assert_allclose(frames.mean((1, 2, 3)), [40, 120, 200], atol=3)


def test_moments_and_latents(cli, moments):
    dataset = jaxenc.open_dataset(moments)
    stored = dataset[0]["image_moments"]
    wanted = dataset.tokenizer().decode(stored)
    cli("decode", f"--input={moments}", "--output=png", "--limit=1")
    np.testing.assert_equal(pictures(), {"000000_view000": wanted[0], "000000_view001": wanted[1]})
    np.save("latents.npy", stored[..., :6])
    np.save("overflowed.npy", np.stack([stored[0], stored[1] * np.inf]))
    model = f"--model={dataset.manifest['model']['name']}"
    cli("decode", "--input=latents.npy", "--output=z", "--latents=raw", model)
    np.testing.assert_equal(pictures("z"), {"000000": wanted[0], "000001": wanted[1]})
    assert (
        "record 1: The latents hold"
        in cli("decode", "--input=overflowed.npy", "--output=y", model, exit=2).err
    )
    assert "needs a codebook" in cli("decode", f"--input={moments}", "--output=y", "--mask_id=3", exit=2).err
    assert not os.path.exists("y")


def test_awkward_keys_and_names_stay_inside_and_apart(cli, awkward):
    for _ in range(2):
        cli("decode", f"--input={awkward}", "--output=a/b/png", "--grid=a/b/png/grid.png")
    found = pictures("a/b/png")
    assert len([path for path in Path().rglob("*") if path.is_file()]) == len(found) == 11
    del found["grid"]
    assert {picture.tobytes() for picture in found.values()} == {noise(n, 8, 8).tobytes() for n in range(10)}


def test_flat_codes_and_a_mask_id(cli, tiny, compiled_once):
    codes = np.random.default_rng(0).integers(1024, size=(2, 16))
    codes[1, :5] = 1024
    np.save("flat.npy", codes)
    flags = ("--input=flat.npy", "--model=tiny", "--output=png", "--resolution=32")
    refusal = cli("decode", *flags, exit=2).err
    assert "flat.npy, record 1: Code 1024 is out of range" in refusal
    assert "--mask_id" in refusal
    assert "can't be decoded as 1024" in cli("decode", *flags, "--mask_id=1024", "--mask_as=1024", exit=2).err
    assert "Code 1024" in cli("decode", *flags, "--mask_id=-1", exit=2).err
    assert not os.path.exists("png")
    for extra, code in (((), 0), (("--mask_as=7",), 7)):
        cli("decode", *flags, "--mask_id=1024", *extra)
        wanted = tiny.decode(np.where(codes == 1024, code, codes), (4, 4))
        np.testing.assert_equal(list(pictures().values()), list(wanted))


@pytest.mark.parametrize(
    ("shape", "resolution", "found"),
    [
        ((4, 4), None, ((), (4, 4))),
        ((3, 5, 16, 16), None, ((3, 5), (16, 16))),
        ((1024, 1024), None, ((1024,), (32, 32))),
        ((3, 256), None, ((3,), (16, 16))),
        ((1, 10, 256), None, ((1, 10), (16, 16))),
        ((3, 32, 64), None, None),
        ((3, 32, 64), "256x512", ((3,), (32, 64))),
        ((3, 24), "32x48", ((3,), (4, 6))),
        ((3, 257), None, None),
        ((), None, None),
    ],
)
def test_the_grid_is_found_or_asked_for(tiny, shape, resolution, found):
    assert npy_codes._grid_of(shape, tiny, resolution) == found


def test_wrong_requests_write_nothing(cli, views, compiled_once):
    write({"mine/000000.png": png(0), "text.npy": "no array", "cut.npy": npy(np.zeros((9, 4, 4), int))[:200]})
    for name, array in {
        "odd": np.zeros((3, 5), int),
        "real": np.zeros((4, 4)),
        "pickle": np.array([{}]),
    }.items():
        np.save(name, array)
    before = sorted(Path().rglob("*"))
    causes = {
        "--output=mine": "already holds other files",
        "--output=text.npy": "isn't a writable folder",
        "--grid=mine/000000.png": "jaxenc didn't make it",
        "--grid=grid.jpg": "ends in .png",
        "--fps=8": "for --clip_format=mp4",
        "--limit=0": "at least 1",
        "--resolution=64": "knows its own",
        "--input=odd.npy": "give --model",
        "--input=odd.npy --model=tiny": "give --resolution",
        "--input=odd.npy --model=tiny --resolution=30": "multiples of 8",
        "--input=real.npy --model=tiny": "must be integers",
        **{f"--input={name}.npy --model=tiny": "as an array" for name in ("text", "cut", "pickle", "absent")},
    }
    for flags, cause in causes.items():
        assert cause in cli("decode", f"--input={views}", "--output=png", *flags.split(), exit=2).err
    assert "--output, --grid or both" in cli("decode", f"--input={views}", exit=2).err
    assert sorted(Path().rglob("*")) == before
    assert Path("mine/000000.png").read_bytes() == png(0)
