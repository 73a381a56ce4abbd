"""The manual's commands and snippets work, its links lead somewhere, and every config loads."""

import importlib
import itertools
import re
import shlex
import shutil
import subprocess
import sys
import typing

import pytest
from making import ROOT, png, write
from model_files import load_case, publish
from PIL import Image
from text_models import write_case
from videos import movie

import jaxenc
from jaxenc.cli import main
from jaxenc.models.loading.presets import PRESETS

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RECIPES = ROOT / "docs/recipes.md"
CONFIGS = sorted(ROOT.glob("configs/*.yaml"))


def blocks(page, *languages):
    return re.findall(rf"^```(?:{'|'.join(languages)})\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(texts):
    lines = "\n".join(texts).replace("\\\n", " ").splitlines()
    return [words for line in lines for part in line.split("&&") if (words := shlex.split(part, True))]


@pytest.mark.slow
def test_the_readme_runs_and_so_do_the_other_pages_snippets(cli, tmp_path):
    """Its `sh` blocks run as they are, but for installing and testing. A `bash` block needs real data."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for program, *arguments in commands(blocks(PAGES[0], "sh")):
        if program == "jaxenc":
            cli(*arguments)
        elif program == "python":
            subprocess.run([sys.executable, *arguments], check=True)
        else:
            assert program in ("python3", ".", "pip", "pytest")
    for picture in ("reconstructions.png", "preview.png", "samples.png"):
        assert min(Image.open(picture).size) >= 128
    assert (tmp_path / "hub/README.md").exists() and (tmp_path / "report.html").exists()
    side = jaxenc.load_tokenizer("tiny").resolution
    cli("encode", "--input=examples/photos", "--output=originals", "--model=pixels", f"--resolution={side}")
    sheet = Image.open("reconstructions.png").convert("RGB").tobytes()
    for record in jaxenc.open_dataset("originals"):  # The first command promises the photographs too.
        assert record["image_codes"][side // 2].tobytes() in sheet
    for page in PAGES:
        if page != RECIPES:
            exec("\n".join(blocks(page, "python")), {})


@pytest.mark.slow
def test_the_recipes_run(cli, tmp_path):
    """With small models in place of the published ones, and at a small size."""
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    for n in range(2):
        picture, caption = png(n, 32, 48), f"picture {n}"
        write({f"images/{n}.png": picture, f"images/{n}.txt": caption, f"edges/{n}.png": picture}, "controls")
        write({f"my_dog/{n}.png": picture, f"my_dog/{n}.txt": "asleep\non a bed", f"dogs/{n}.png": picture})
        write({f"{n}.png": picture, f"style{n}.png": png(n, 48, 32)})
    write({"edits.csv": "target,source,style,caption\n0.png,1.png,style0.png,a\n1.png,0.png,style1.png,b"})
    write({"videos/a.mp4": movie(90, 16, "mp4"), "videos/a.txt": "stripes"})
    models = {name: publish(load_case(name), tmp_path / name) for name in ("diffusers_kl", "wan21")}
    text_model = write_case("t5_spiece", tmp_path / "t5")
    for _, command, *flags in commands(blocks(RECIPES, "bash")):
        model = models["wan21" if "--model=wan2.1-vae" in flags else "diffusers_kl"]
        small = [f"--model={model}", f"--text_model={text_model}", "--resolution=48", "--text_length=16"]
        cli(command, *flags, *(small if command == "encode" else []))
    exec("\n".join(blocks(RECIPES, "python")), made := {})
    captions = {text for batch in itertools.islice(made["batches"], 16) for text in batch["caption"]}
    assert captions == {"sks dog, asleep", "sks dog, on a bed", "a photo of a dog"}
    assert made["control"].shape[1:3] == tuple(2 * side for side in made["latents"].shape[1:3])
    assert made["source"].shape == made["target"].shape != made["style"].shape
    assert made["condition"].shape == (1, 21, 12, 12, 20)


@pytest.fixture
def parse(cli, tmp_path, monkeypatch):
    """Runs a command up to the point where its flags and config have become settings."""
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    shutil.copy(ROOT / "configs/imagen.yaml", "job.yaml")

    def run(*arguments):
        module, _, name = main.COMMANDS[" ".join(arguments[: 1 + (arguments[0] == "tpu")])].home.partition(
            ":"
        )
        home, parsed = importlib.import_module(f"jaxenc.cli.{module}"), []

        def stop(settings, **_):
            parsed.append(settings)
            return 0

        stop.__annotations__ = typing.get_type_hints(getattr(home, name))
        monkeypatch.setattr(home, name, stop)
        cli(*arguments)
        assert parsed

    return run


def test_every_command_that_is_shown_parses(parse):
    shown = [block for page in PAGES for block in blocks(page, "sh", "bash")]
    shown += [line for config in CONFIGS for line in re.findall(r"^# +(jaxenc .*)", config.read_text(), re.M)]
    ours = [arguments for program, *arguments in commands(shown) if program == "jaxenc"]
    for arguments in ours:
        parse(*arguments)
    used = {argument for arguments in ours for argument in arguments}
    assert {f"--config=configs/{config.name}" for config in CONFIGS} <= used


def test_every_flag_that_is_named_exists(cli):
    known = "".join(cli(*name.split(), "--help").out for name in main.COMMANDS) + "--help "
    known += "--nodes --ntasks --gpus --array --wrap --cpus "  # Slurm's.
    known += "--apply_t5_attn_mask --skip_cache_check --validation_split "  # sd-scripts'.
    known += "--data --num "  # REPA's and EDM2's.
    known += "".join(path.read_text() for path in (*ROOT.glob("benchmarks/*.py"), *ROOT.glob("scripts/*.py")))
    for page in PAGES:
        for flag in re.findall(r"(?<![\w-])--[a-z]\w+", page.read_text()):
            assert re.search(rf"{flag}\b", known), f"{page.name} names {flag}"


def test_links_lead_somewhere():
    for page in PAGES:
        for path, heading in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if heading:
                titles = re.findall(r"^#+ (.*)", re.sub("[,`:']", "", target.read_text().lower()), re.M)
                anchors = [title.replace(" ", "-") for title in titles]
                assert heading in anchors, f"{page.name} links to {path}#{heading}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in PAGES[0].read_text()] == []


def test_every_preset_is_listed():
    listed = (ROOT / "docs/models.md").read_text()
    assert [name for name in PRESETS if f"`{name}`" not in listed] == []
