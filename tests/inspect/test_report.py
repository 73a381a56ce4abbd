"""`jaxenc report`."""

import base64
import html.parser
import io
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from made_up import write_dataset, write_stacked_text
from making import ROOT, captioned, noise, png, tar_bytes, write, write_shards
from PIL import Image

import jaxenc
from jaxenc.cli.main import main
from jaxenc.inspect.report import sampling

STORED = ROOT / "tests" / "stored"
ATTACK = "<script>document.title='x'</script><img src=x onerror=\"1\">&amp; It said: 猫"


class Page(html.parser.HTMLParser):
    def __init__(self, path="r.html"):
        super().__init__()
        self.source, self.tags, self.pieces, self.pictures = Path(path).read_text("utf-8"), set(), [], []
        self.feed(self.source)
        self.text = "|".join(self.pieces)
        self.numbers = [int(number) for number in re.findall(r"\|#(\d+) \|", self.text)]

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        for name, value in attributes:
            assert not name.startswith("on") and (name != "href" or value.startswith("#"))
            if name == "src":
                data = base64.b64decode(value.removeprefix("data:image/png;base64,"), validate=True)
                self.pictures.append(np.asarray(Image.open(io.BytesIO(data))))

    def handle_data(self, data):
        self.pieces.append(data)


@pytest.fixture
def report(cli):
    def run(input, *flags, exit=0):
        said = cli("report", f"--input={input}", "--output=r.html", *flags, exit=exit).err
        page = Page()
        page.said = said
        return page

    return run


def test_codes_are_counted_and_decoded(report, images):
    page, dataset = report(images, "--samples=4"), jaxenc.open_dataset(images)
    assert page.numbers[0] == 0 and len(set(page.numbers)) == 4
    wanted = dataset.tokenizer().decode(dataset[page.numbers[3]]["image_codes"])
    np.testing.assert_array_equal(page.pictures[6], wanted)  # Each record also has a mask.
    distinct = len(np.unique([record["image_codes"] for record in dataset]))
    for part in (
        "|12|written|",
        "The charts cover all 12 records.",
        f"{distinct} of 1,024 codes",
        "From 0 to 12 characters; the median is 11. Empty or absent: 1.",
        "|2|4 (33.3%)|",
        "|caption_feat|float16 [up to 3, 5]|12|",
        "|Height x width|32x32|--resolution|",
        "|Pixels given to the model|-1..1|--pixel_range|",
        "|Shape of an encoded picture|4 x 4|",
    ):
        assert part in page.text
    assert "<h1>codes</h1>" in page.source and "<title>jaxenc report: codes</title>" in page.source
    assert not re.search(r"weights_hash|false|--frames|--rules", page.text)


def test_a_large_codebook_is_charted_by_the_codes_that_occur(report):
    codes = np.array([[0, 16384], [262143, 262143]], np.uint32)
    roles = {"image_codes": ("codes", "height", "width")}
    write_dataset("in", [{"key": "a", "image_codes": codes}], 1, roles, model={"codebook_size": 262144})
    page = report("in", "--samples=0")
    assert "3 of 262,144 codes (0.00114%) occur in 4 tokens" in page.text and "by chance" in page.text
    assert re.findall(r"ranks \d to \d: ([\d.]+) uses", page.source) == ["2.0", "1.0", "1.0"]


def test_latent_statistics_and_class_names_without_the_model(report, moments):
    page = report(moments, "--model=absent/folder/vae.safetensors")
    assert "the model can't be loaded" in page.text and "the model can't be loaded" in page.said
    assert page.numbers == [0, 1, 2] and not page.pictures
    stored = np.array([record["image_moments"] for record in jaxenc.open_dataset(moments)], np.float64)
    mean, variance = stored[..., 5], np.exp(stored[..., 11])
    assert f"|channel 5|{mean.mean():.4g} ± {np.sqrt(mean.var() + variance.mean()):.4g}|" in page.text
    assert "|0: cat|2 (66.7%)|" in page.text and "|label|1 (dog)|" in page.text


@pytest.mark.parametrize(
    ("dataset", "part", "pictures"),
    [
        pytest.param(
            "format_1/finished", "|Samples are kept if|score != 0.6|--where|", 6, marks=pytest.mark.slow
        ),
        ("format_1/half_done", "is unfinished: it has 1 of 2 shards", 3),
        ("format_1/converted", "Caption lengths: members/txt", 7),  # One file is no picture.
        ("format_2/finished", "|8x24|2 (33.3%)|", 6),
        ("format_2/half_done", "Lengths: caption_embedding", 3),
    ],
)
def test_stored_datasets(report, dataset, part, pictures):
    page = report(STORED / dataset)
    assert part in page.text
    assert len(page.pictures) == pictures


def test_bfloat16_stacked_layers_and_lists_of_captions_are_described(report, cli):
    write_stacked_text("in")
    page = report("in")
    for text in (page.text, cli("show", "--input=in").out):
        assert "bfloat16 [1, 2, 12], from 0 to 2.294e+06" in text and '["one 0", "two 0"]' in text
    assert "From 1 to 3 tokens" in page.text


def test_clips_and_views(report, clips, views):
    page = report(clips, "--samples=0")
    assert "From 2 to 6 stored frames" in page.text and not page.numbers
    page = report(views, "--samples=1")
    np.testing.assert_equal(page.pictures[:2], [noise(0, 8, 8), noise(0, 8, 8)[:, ::-1]])
    assert "|mask, view 1, from " in page.text


def test_a_dataset_and_its_report_in_a_bucket(cli, views, bucket):
    bucket.put(str(views), "bucket/views", recursive=True)
    # Not through `cli`, which would take the emulator's tracebacks for jaxenc's.
    assert main(["report", "--input=gs://bucket/views", "--output=gs://bucket/r.html"]) == 0
    write({"r.html": bucket.cat_file("bucket/r.html")})
    assert len(Page().pictures) == 16


def test_jobs_without_records(report, cli, pixels):
    pixels(write_shards(1, 2), "--where=key == 'none'")
    assert "|0|written|2|filtered|" in report("out").text
    os.makedirs("new/jaxenc-progress/workers")
    assert "The job has no plan yet" in report("new").text


def test_text_stays_text_and_credentials_stay_out(report, pixels):
    url = "https://me:hunter2@a.test/x.jpg?sig=hunter3#hunter4"
    metadata = json.dumps({"url": url, url: [f"see {url} now"]}).replace("/", "\\/")
    folder = "<b>cat&dog"
    files = {
        "a<i>.png": png(0),
        "a<i>.txt": ATTACK,
        "a<i>.json": metadata,
        "b.png": png(1),
        "<u>.png": "<em>",
        "<u>.txt": "skipped",
    }
    files |= {"b.url": "https://me:hunter 5@a.test/y", "b.txt": "\x1b" + "z" * 1980 + url}
    write({f"{folder}/{name}": data for name, data in files.items()} | {"other/c.png": png(2)}, "in")
    pixels("in", f"--where=caption != '<q>{url}'")
    page = report("out")
    assert page.tags.isdisjoint({"script", "i", "u", "em", "q", "link", "iframe"})
    assert "hunter" not in page.source and "\x1b" not in page.source
    for part in (ATTACK, f"0: {folder}", f"{folder}/a<i>", "starts with b'<em>'", "<q>https://a.test/x.jpg"):
        assert part in page.text


def test_a_large_dataset_is_sampled_by_the_seed(report, numbered, monkeypatch):
    monkeypatch.setattr(sampling, "_MOST_SHARDS", 6)
    page = report(numbered, "--chart_records=40", "--samples=8")
    assert "a random sample of 40 of 120 records, drawn from 6 of 12 shards" in page.text
    assert page.numbers[:2] == [0, 1] and len(set(page.numbers)) == 8
    assert len({number // 10 for number in page.numbers[2:]}) > 1
    np.testing.assert_equal(page.pictures, [noise(number, 2, 2) for number in page.numbers])
    assert report(numbered, "--chart_records=40", "--samples=8").source == page.source
    assert report(numbered, "--chart_records=40", "--samples=8", "--seed=1").numbers != page.numbers


def test_the_sample_favours_no_record(tmp_path, monkeypatch):
    rows = [{"key": str(n)} for n in range(23)]
    dataset = jaxenc.open_dataset(write_dataset(tmp_path / "d", rows, 5, {}))
    drawn = [sampling.RecordSample(dataset.files, 6, seed).numbers for seed in range(500)]
    assert all(len(set(numbers)) == 6 for numbers in drawn)
    np.testing.assert_allclose(np.bincount(np.ravel(drawn)), np.full(23, 500 * 6 / 23), rtol=0.25)
    monkeypatch.setattr(sampling, "_DOWNLOAD_BYTES", 2 << 17)
    dataset.files.window = 4  # As if it were remote.
    assert len({number // 5 for number in sampling.RecordSample(dataset.files, 99, 0).numbers}) == 2


def test_skips_are_grouped_and_sampled(report, pixels, monkeypatch):
    for shard in range(2):
        bad = {f"bad{shard}{n}.png": f"text {n}" for n in range(3)} | {f"empty{shard}.png": ""}
        write({f"{shard}.tar": tar_bytes(captioned(range(5)) | bad)})
    pixels("*.tar")
    page = report("out")
    assert "|png: not a picture: it starts with …|6 (75.0%)|png: an empty file|2 (25.0%)|" in page.text
    assert "|bad00|0.tar|png: not a picture: it starts with b'text 0'|" in page.text
    monkeypatch.setattr(sampling, "_MOST_LISTS", 1)
    assert "of a sample of 4 of them" in report("out").text


@pytest.mark.parametrize(
    ("one", "other", "are_alike"),
    [
        ("url: the download failed: HTTP 404", "url: the download failed: HTTP 403", False),
        ("file: cat.jpg: No such file", "file: my dog (2).jpeg: No such file", True),
        ("file: cat.jpg: No such file", "file: cat.jpg: Permission denied", False),
        ("jpg: 20x30 pixels are too few", "jpg: 1,000x9 pixels are too few", True),
        ("url: a.example.com isn't known", "url: b.test isn't known", True),
        ("the class 'a b' isn't among the input's; x", "the class \"c's\" isn't among the input's; x", True),
        ("before.png: an empty file", "before.png: a damaged picture", False),
    ],
)
def test_kinds_of_reason(one, other, are_alike):
    assert (sampling.kind_of(one) == sampling.kind_of(other)) == are_alike


def test_damage_is_named_and_the_rest_is_reported(report):
    shutil.copytree(STORED / "format_1/finished", "d")
    os.remove("d/jaxenc-train.array_record-00001-of-00002")
    shutil.rmtree("d/skipped")
    page = report("d", "--samples=0", exit=1)
    for part in ("00001-of-00002", ".jsonl is missing or damaged", "cover 3 of 6 records"):
        assert part in page.text and part in page.said


def test_wrong_requests_write_nothing(cli, views):
    write({"mine.html": "mine"})
    causes = {
        "--output=mine.html": "didn't make it",
        "--output=r": ".html",
        "--input=absent": "doesn't exist",
    }
    for flag, cause in causes.items():
        assert cause in cli("report", f"--input={views}", "--output=r.html", flag, exit=2).err
    assert os.listdir() == ["mine.html"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_a_caption_as_text(report, pixels):
    write({"in/a.png": png(0), "in/a.txt": ATTACK})
    pixels("in")
    report("out")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --user-data-dir=profile --dump-dom"
    if os.geteuid() == 0:
        flags += " --no-sandbox"
    command = ["chromium", *flags.split(), Path("r.html").absolute().as_uri()]
    write({"seen.html": subprocess.run(command, capture_output=True, check=True, timeout=120).stdout})
    seen = Page("seen.html")
    assert "jaxenc report: out" in seen.text and ATTACK in seen.text and "script" not in seen.tags
