"""What is checked before a slice is rented, and what reaches its workers."""

import functools
import importlib.metadata
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import standin_cloud
from making import write
from standin_cloud import JOB, ONE_HOST, SLICE, TWO_HOSTS, wait_until, with_usual

import jaxenc
from jaxenc.cli import flags
from jaxenc.cli.main import main
from jaxenc.job.settings import EncodeSettings
from jaxenc.models.encoders.text import load_text_encoder
from jaxenc.models.loading.resolve import resolve
from jaxenc.models.text.settings import TextSettings
from jaxenc.tpu import bundle, gcloud
from jaxenc.tpu.portable import make_portable

cloud = standin_cloud.cloud

PACKAGE = Path(jaxenc.__file__).parent


def portable(*arguments):
    given = flags.read(EncodeSettings, "encode", with_usual(JOB, arguments))
    return make_portable(flags.build(EncodeSettings, "encode", given), given)


def job_folder(cloud):
    (folder,) = cloud.homes()[0].glob(".jaxenc/jobs/*")
    return folder


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--output=codes", "each worker's own disk"),
        ("--output=file:///mnt/codes", "each worker's own disk"),
        ("--output=memory://codes", "each worker's own disk"),
        ("--profile=trace", "--profile=trace: give a gs:// path"),
        ("--input=~/photos", "--input=~/photos is on this machine"),
        ("--path_template=/data/{id}.jpg", "is on this machine"),
        ("--model=missing/last.ckpt", "no such file or folder"),
        ("--model=dale-mini", "Did you mean dalle-mini?"),
        ("--model_config=missing.yaml", "no such file"),
        ("--text_model=missing", "no such file or folder"),
        ("--classes=missing.txt", "missing.txt"),
        ("--join=mask=~/masks", "masks is on this machine"),
        ("--join=.", "--join=. is on this machine"),
        ("--where=a <", "--where"),
        ("--resolutoin=256", "did you mean --resolution?"),
        ("--nodistributed", "leave it out"),
        ("--name=me@pod", "letters, digits and dashes"),
        ("--zone=a;b", "letters, digits and dashes"),
        ("--accelerator_type=v5e-16", "v5litepod"),
        ("--max_restarts=-1", "at least 0"),
    ],
)
def test_a_wrong_request_is_refused_before_gcloud_runs(cloud, capsys, flag, cause):
    assert cloud.launch(flag, job=(*JOB, ONE_HOST)) == 2
    assert cause in capsys.readouterr().err
    assert not cloud["calls"]


def test_a_new_slice_needs_a_type_and_gcloud(cloud, capsys):
    assert cloud.launch() == 2
    assert "give --accelerator_type" in capsys.readouterr().err
    (cloud.root / "bin/gcloud").unlink()
    assert cloud.launch(ONE_HOST) == 2
    assert "gcloud isn't on the PATH" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("size", "key", "agent", "advice"),
    [
        (TWO_HOSTS, "open", "other", "Run `ssh-add ~/.ssh/google_compute_engine`"),
        (TWO_HOSTS, None, "other", "Run `ssh-keygen"),
        (ONE_HOST, "locked", None, "has a passphrase"),
        (ONE_HOST, "open", "other", None),
        (TWO_HOSTS, "locked", "gcloud", None),
        (TWO_HOSTS, None, None, None),
    ],
)
def test_the_ssh_key_is_checked_before_renting(
    cloud, tmp_path, monkeypatch, capsys, size, key, agent, advice
):
    monkeypatch.setenv("HOME", str(tmp_path))
    if key:
        write({".ssh/google_compute_engine": ""}, tmp_path)
    cloud.program("bin/ssh-add", f"echo '256 SHA256:{agent} me (RSA)'" if agent else "exit 2")
    unlock = "echo 'incorrect passphrase supplied' >&2; exit 255" if key == "locked" else "exit 0"
    cloud.program("bin/ssh-keygen", f"[ $1 = -l ] || {{ {unlock}; }}; echo '256 SHA256:gcloud me (RSA)'")
    cloud.fault("create", "There is no more capacity in the zone")
    assert cloud.launch(size, "--max_restarts=0") == (2 if advice else 1)
    assert (advice or "capacity") in capsys.readouterr().err
    assert bool(cloud.calls("create")) == (advice is None)


def test_a_dry_run_prints_what_a_launch_runs(cloud, capsys):
    arguments = (ONE_HOST, "--spot", "--project=it's $(mine)")
    assert cloud.launch(*arguments, "--dry_run") == 0
    assert not cloud["calls"]
    printed = shlex.split(capsys.readouterr().out, comments=True)
    commands = {tuple(command.split("\0")[1:-1]) for command in "\0".join([*printed, ""]).split("gcloud")[1:]}
    cloud.job("exit 0")  # It prints nothing, so the log is always asked for from its start.
    assert cloud.launch(*arguments) == 0
    assert commands == set(map(tuple, cloud["calls"]))


def test_workers_get_this_build_and_exactly_the_flags_given(cloud, tmp_path):
    config = tmp_path / "job.yaml"
    config.write_text("name: other\nspot: yes\nseed: 0\nflip: no\nresolution: 128\nrename: {txt: prompt}\n")
    awkward = 'pipe:cat "it\'s" $(touch a) `touch b`; \\ #\n\u00a0é😀 {0,1}.tar'
    assert cloud.launch(ONE_HOST, f"--config={config}", f"--input={awkward}", "--resolution=64") == 0
    folder = job_folder(cloud)
    assert cloud.starts() == ["-m jaxenc encode --config=job.yaml --distributed"]
    assert flags.read(EncodeSettings, "encode", [f"--config={folder / 'job.yaml'}"]) == {
        "input": ("gs://data/{0..3}.tar", awkward),
        "output": "gs://codes/run",
        "model": "pixels",
        "seed": 0,
        "flip": False,
        "resolution": "64",
        "rename": ("txt=prompt",),
    }
    for name in ("tpu/worker.py", "models/tiny/model.safetensors"):
        assert (folder / "jaxenc" / name).read_bytes() == (PACKAGE / name).read_bytes()
    assert f"jax[tpu]=={importlib.metadata.version('jax')}\n" in (folder / "requirements.txt").read_text()
    assert f"venv --python 3.{sys.version_info.minor} " in (cloud.homes()[0] / "uv_calls").read_text()
    assert cloud.command("status", f"--config={config}") == 0


def test_a_jobs_config_serves_compile(cloud, tmp_path, capsys):
    config = tmp_path / "job.yaml"
    config.write_text("name: pod\ninput: gs://data\nmodel: tiny\naccelerator_type: v5litepod-12\n")
    assert main(["tpu", "compile", f"--config={config}"]) == 2
    assert "--accelerator_type=v5litepod-12" in capsys.readouterr().err


def test_requirements_come_from_the_metadata_where_there_is_no_checkout(monkeypatch, tmp_path):
    monkeypatch.setattr(bundle, "_PACKAGE", tmp_path / "jaxenc")
    pins = bundle.requirements()
    assert {f"{name}=={importlib.metadata.version(name)}" for name in ("flax", "gcsfs")} <= set(pins)
    assert any(pin.startswith("jax[tpu]==") for pin in pins)
    assert not [pin for pin in pins if "extra" in pin or pin.startswith(("pytest", "jaxenc", "jax[cuda"))]


def test_a_local_checkpoint_reaches_the_workers_without_the_rest_of_its_folder(cloud, tmp_path):
    pipeline = tmp_path / "my pipeline"
    shutil.copytree(PACKAGE / "models/tiny", pipeline / "vae")
    (pipeline / "unet.safetensors").write_bytes(b"huge")
    assert cloud.launch(ONE_HOST, f"--model={pipeline}") == 0
    folder = job_folder(cloud)
    sent = flags.read(EncodeSettings, "encode", [f"--config={folder / 'job.yaml'}"])["model"]
    assert sorted(path.name for path in (folder / "model").iterdir()) == ["config.json", "model.safetensors"]
    assert (folder / sent).read_bytes() == (pipeline / "vae/model.safetensors").read_bytes()
    assert resolve(folder / sent, None).config == resolve(pipeline, None).config

    config = (pipeline / "vae/config.json").rename(tmp_path / "apart.json")
    request = portable(f"--model={pipeline}", f"--model_config={config}")
    assert request.files[request.flags["model_config"]] == config and len(request.files) == 2


def test_a_pipeline_that_is_both_models_is_sent_without_its_denoiser(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "models")
    from text_models import write_case

    pipeline = write_case("flux1", tmp_path / "pipeline")
    shutil.copytree(PACKAGE / "models/tiny", pipeline / "vae")
    write({"transformer/diffusion_pytorch_model.safetensors": b"huge"}, pipeline)
    request = portable(f"--model={pipeline}", f"--text_model={pipeline}")
    assert not [name for name in request.files if "diffusion_pytorch_model" in name]
    worker = tmp_path / "worker"
    write({name: path.read_bytes() for name, path in request.files.items()}, worker)
    monkeypatch.chdir(worker)
    here, there = (TextSettings(text_model=model) for model in (str(pipeline), request.flags["text_model"]))
    load = functools.partial(load_text_encoder, precision="exact", store_dtype=None)
    assert load(there).identity == load(here).identity
    assert any(pin.startswith("tokenizers") for pin in bundle.requirements())


def test_all_shards_of_the_text_weights_are_sent(tmp_path):
    shards = [f"t5-0000{number}-of-00002.safetensors" for number in (1, 2)]
    write(dict.fromkeys(shards, b"weights"), tmp_path)
    request = portable("--text_model=someone/t5", f"--text_weights={tmp_path / shards[0]}")
    assert request.files == {f"text_weights/0/{shard}": tmp_path / shard for shard in shards}
    assert request.flags["text_weights"][0] in request.files


def test_local_tables_and_class_lists_are_sent(tmp_path):
    write({"a/t.csv": "key,x\n", "b/t.csv": "key,y\n", "names.txt": "cat\n"}, tmp_path)
    joins = [tmp_path / "a/t.csv", "gs://data/t.csv", "mask=gs://data/masks", tmp_path / "b/t.csv"]
    request = portable(f"--classes={tmp_path}/names.txt", *(f"--join={join}" for join in joins))
    assert [request.files.get(value, value) for value in request.flags["join"]] == joins
    assert request.files[request.flags["classes"]] == tmp_path / "names.txt"


def test_a_damaged_checkpoint_is_refused_here(cloud, tmp_path, capsys):
    (tmp_path / "last.ckpt").write_bytes(b"not weights")
    assert cloud.launch(ONE_HOST, f"--model={tmp_path / 'last.ckpt'}") == 2
    assert "last.ckpt" in capsys.readouterr().err and not cloud["calls"]


@pytest.mark.parametrize("model", ["dalle-mini", "someone/vae@main", "gs://models/vae"])
def test_workers_download_other_models_themselves(model):
    request = portable(f"--model={model}")
    assert request.flags["model"] == model and not request.files


def test_a_token_goes_only_to_a_job_that_may_need_it_and_does_not_change_which_job_it_is(monkeypatch):
    without = bundle.Bundle.of(portable("--model=someone/vae"))
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert not portable().environment
    assert portable("--input=hf://datasets/a/b").environment == {"HF_TOKEN": "hf_secret"}
    assert portable("--text_model=someone/t5").environment == {"HF_TOKEN": "hf_secret"}
    assert bundle.Bundle.of(portable("--model=someone/vae")).job == without.job


def test_no_secret_is_in_a_command_line_or_a_log(cloud, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_SECRET1")
    url = "https://me:SECRET2@example.com/a.tar?Signature=SECRET3"
    job = (f"--input={url}", "--input=pipe:fetch --key SECRET4 b.tar", "--output=gs://c/d", "--model=a/vae")
    cloud.job(f"""
        echo "$HF_TOKEN" > "$HOME/token"; echo "sent $HF_TOKEN to {url}"
        echo "b.tar failed: the command exited with status 1. It said: bad key SECRET4"; touch "$HOME/up"
        until [ -f "$STANDIN_CLOUD/gate" ]; do sleep 0.1; done; exit 1""")
    running = []

    def look():
        cloud.wait_for_job()
        running.extend(cloud.command_lines())
        cloud.open_gate()

    assert cloud.launch(ONE_HOST, "--dry_run", job=job) == 0
    assert cloud.launch(ONE_HOST, "--max_restarts=0", job=job, events=[look]) == 1
    (home,) = cloud.homes()
    log = next(home.glob(".jaxenc/runs/*/log")).read_text()
    assert "sent <hidden> to https://example.com/a.tar\n" in log and running
    assert "SECRET" not in json.dumps([log, running, cloud["calls"], *capsys.readouterr()])
    assert (home / "token").read_text() == "hf_SECRET1\n"
    assert (home / ".jaxenc").stat().st_mode & 0o077 == 0 and not list(home.glob("*.tar"))


def test_a_command_that_hangs_is_ended_with_its_children(cloud, monkeypatch):
    monkeypatch.setenv("STANDIN_WORKER", f"{cloud.root}/here")
    result = gcloud.run(["sh", "-c", "sleep 1000 & sleep 1000"], 0.2)
    assert result.status and "no answer" in result.complaint
    wait_until(lambda: not cloud.command_lines())


def test_help_and_status_do_not_import_jax():
    script = (
        "import sys; from jaxenc.cli.main import main;"
        f"assert not main(['tpu', 'launch', '--help']) and not main(['tpu', 'status', *{SLICE}]);"
        "assert 'jax' not in sys.modules"
    )
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "--accelerator_type" in shown and "--resolution" in shown and "There is no slice" in shown
