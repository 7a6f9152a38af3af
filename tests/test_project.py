"""The command line as a whole, the package, and the docs' examples."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest

import psgcnet
from psgcnet.data.dataset import read_dataset
from psgcnet.export.pipeline import Target
from psgcnet.export.sample_inputs import generate_frames
from psgcnet.model.checkpoint import load_checkpoint
from psgcnet.model.network import compute_flops_per_pixel

COMMANDS = ["label", "survey", "check", "train", "eval", "count", "models", "export", "fps"]


def test_help_has_an_example_and_loads_no_large_library(run_python, run_cli):
    for command in COMMANDS:
        assert f"Example: psgcnet {command}" in run_cli(command, "--help").stdout
    process = run_python("-X", "importtime", "-m", "psgcnet", "train", "--help")
    assert "--minutes" in process.stdout and not re.search(
        r"\| +(torch|numpy|PIL)$", process.stderr, re.M
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("check nowhere", "nowhere: no such file or directory"),
        ("check empty", "empty: found no files"),
        ("check empty --format what", "unknown format"),
        ("train empty --out run --crop 100", "--crop must be a multiple of 16, got 100"),
        ("train empty --out run --minutes nan", "--minutes must be > 0, got nan"),
        ("train empty --out run --backbone big", "must be one of vgg19"),
        ("train empty --out run --steps many", "'--steps'"),
        ("train empty --out run --recipe mine", "unknown --recipe"),
        ("train", "DATA"),
        ("eval gone.pth empty", "gone.pth: no such model"),
        ("count empty", "empty: has no images"),
        ("count a.jpg --overlays", "add --out"),
        ("count a.jpg --fast", "No such option"),
        ("label nowhere", "nowhere: no such file or directory"),
        ("label empty --port 70000", "choose another --port"),
        ("survey sample empty --out run", "empty: has no images"),
        ("survey sample empty --out run --samples 3", "--samples must be from 10"),
        ("survey estimate empty", "empty: has no design.npz"),
        ("export junk.pth", "junk.pth: "),
        ("export junk.pth --size big", "not a size"),
        ("export junk.pth --precision int8", "--calibrate"),
        ("fps --engine gone.plan", "gone.plan: no such model"),
    ],
)
def test_bad_input_gets_one_line(run_cli, tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "junk.pth").write_text("junk")
    process = run_cli(*command.split())
    assert process.returncode and not process.stdout
    assert message in process.stderr and process.stderr.count("\n") == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "junk.pth"]


def test_version(run_cli):
    assert run_cli("--version").stdout == f"psgcnet {psgcnet.__version__}\n"


def test_bug_is_not_reported_as_a_user_error(run_cli, monkeypatch):
    def raise_bug(*arguments, **options):
        raise ValueError("a bug")

    monkeypatch.setattr("psgcnet.data.dataset.read_dataset", raise_bug)
    with pytest.raises(ValueError, match="a bug"):
        run_cli("check", "photos")


def test_the_list_of_packages_matches_the_tree(project_root):
    listed = re.search(
        r"packages = \[\n(.*?)\]", (project_root / "pyproject.toml").read_text(), re.S
    )[1]
    directories = [
        p.parent
        for pattern in ("[!.]*", "[!.]*/*", "[!.]*/*/*")
        for p in project_root.glob(f"{pattern}/__init__.py")
        if not p.is_relative_to(project_root / "build")  # left by `pip wheel`
    ]
    names = {
        ".".join(f.relative_to(project_root).parts).removeprefix("psgcnet.") for f in directories
    }
    expected = {name if name == "psgcnet" else f"psgcnet.{name}" for name in names}
    assert set(re.findall(r'"(.*?)"', listed)) == expected


@pytest.mark.parametrize("name", ["crowd", "dronecrowd", "traffic", "trees"])
def test_bundled_models(project_root, name):
    files = sorted((project_root / "psgcnet/bundled").glob(f"{name}.*"))
    assert [file.suffix for file in files] == [".onnx", ".pth"]
    assert sum(file.stat().st_size for file in files[0].parent.iterdir()) < 39e6
    counter = psgcnet.load(name, "cpu")
    metadata = counter.runner.metadata
    flops_per_pixel = compute_flops_per_pixel(metadata.architecture)
    assert flops_per_pixel * 1920 * 1080 * metadata.preprocessing.scale**2 < 120e9
    rgb = generate_frames(load_checkpoint(files[1]).network, Target().profile)[0]
    expected = psgcnet.load(files[1], "cpu").runner(rgb)
    assert expected.sum() > 10
    np.testing.assert_allclose(counter.runner(rgb), expected, atol=1e-4)


def test_models_lists_every_bundled_model(project_root, run_cli):
    records = {record["name"]: record for record in json.loads(run_cli("models", "--json").stdout)}
    assert set(records) == {path.stem for path in project_root.glob("psgcnet/bundled/*.onnx")}
    assert records["trees"]["ground_resolution"] == pytest.approx(0.6, abs=0.01)
    text, page = run_cli("models").stdout, (project_root / "docs/models.md").read_text()
    page += (project_root / "docs/dronecrowd.md").read_text()
    for record in records.values():
        assert record["terms"] in text and f"| {record['test_mae']} (" in page


def test_count_uses_the_crowd_model_and_says_so(run_cli, shared_data_directory):
    process = run_cli(
        "count",
        shared_data_directory / "shanghaitech/part_B/test_data/images/IMG_1.jpg",
        "--device",
        "cpu",
    )
    assert "Counting with crowd: onnxruntime on cpu, fp32" in process.stderr
    low, high = map(int, re.search(r"90%: (\d+) to (\d+)", process.stdout).groups())
    assert low <= 23 <= high < 40


def find_code_blocks(project_root, language):
    for page in [project_root / "README.md", *sorted((project_root / "docs").glob("*.md"))]:
        yield from re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


@pytest.fixture
def example_directory(v1_model_directory, synthetic_dataset_directory, tmp_path, monkeypatch):
    """A working directory with the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(v1_model_directory / "sheep.onnx", "psgc.onnx")
    shutil.copy(v1_model_directory / "sheep.pth", "sheep.pth")
    shutil.copy(v1_model_directory / "field.png", "photo.png")
    shutil.copytree(synthetic_dataset_directory, "photos")
    return tmp_path


def test_python_examples_in_docs_run(project_root, example_directory):
    examples = list(find_code_blocks(project_root, "python"))
    assert len(examples) >= 4
    for example in examples:
        exec(example, {})


def test_api_examples_of_version_1_run_and_count(v1_model_directory, example_directory, capsys):
    page = (v1_model_directory / "api.md").read_text()
    counting, files, training, network = re.findall(r"```python\n(.*?)```", page, re.S)
    exec(counting, variables := {})
    assert variables["result"].count == pytest.approx(19.91, abs=0.01)
    capsys.readouterr()
    exec(files, {})
    counts = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()]
    samples = read_dataset("photos").split("test")
    assert counts == pytest.approx([len(sample.points) for sample in samples], abs=1.5)
    exec(training, {})
    assert 0 < float(capsys.readouterr().out.split()[-1]) < 20
    assert (example_directory / "short.onnx").exists()
    exec(network, variables)
    assert variables["density"].shape == (2, 1, 13, 19)


def test_the_docs_commands_have_only_real_options(project_root, run_cli):
    lines = [
        line
        for block in find_code_blocks(project_root, "sh")
        for line in block.replace("\\\n", " ").splitlines()
    ]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("psgcnet ")]
    assert {words[1] for words in commands} == set(COMMANDS)
    for _, command, *words in commands:
        subcommand = words[:1] if command == "survey" else []
        known_options = re.findall(r"--[\w-]+", run_cli(command, *subcommand, "--help").stdout)
        assert [word for word in words if word.startswith("--") and word not in known_options] == []
