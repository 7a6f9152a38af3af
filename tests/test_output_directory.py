import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from psgcnet.errors import OutputExistsError
from psgcnet.output_directory import (
    Origin,
    get_origin,
    is_output_of,
    is_unmodified_output,
    lock_directory,
    remove_output,
    write_output,
)

HOLD_LOCK_SCRIPT = """
import pathlib, sys
from psgcnet.output_directory import lock_directory

with lock_directory(pathlib.Path(sys.argv[1])):
    print("locked", flush=True)
    sys.stdin.read()
"""


def write_text(path, text, source="psgcnet test"):
    with write_output(path, Origin(source, key=text)) as temporary_path:
        temporary_path.write_text(text)


def test_edited_output_is_neither_replaced_nor_removed(tmp_path):
    path = tmp_path / "a.csv"
    assert not is_unmodified_output(path)
    write_text(path, "one")
    write_text(path, "two")
    assert get_origin(path) == Origin("psgcnet test", "two")

    path.write_text("own")  # the same size
    assert not is_unmodified_output(path)
    remove_output(path, "psgcnet test")
    with pytest.raises(OutputExistsError, match="may hold your edits"):
        write_text(path, "three")
    assert path.read_text() == "own"


def test_output_survives_a_move_together_with_its_input(tmp_path):
    write_text(tmp_path / "old/out/a.csv", "one", source=str(tmp_path / "old/a.jpg"))
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copyfile)
    path = tmp_path / "new/out/a.csv"
    assert is_output_of(path, str(tmp_path / "new/a.jpg"))
    with pytest.raises(OutputExistsError, match=r"is an output of .*a\.jpg"):
        write_text(path, "two", source=str(tmp_path / "other/a.jpg"))


def test_interruption_between_record_and_rename_keeps_the_old_origin(tmp_path, monkeypatch):
    path = tmp_path / "a.csv"
    write_text(path, "one")
    replace = Path.replace

    def interrupt_output_rename(source, destination):
        if destination == path:
            raise KeyboardInterrupt
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", interrupt_output_rename)
    with pytest.raises(KeyboardInterrupt):
        write_text(path, "two")
    assert get_origin(path).key == "one"


def test_lock_excludes_other_processes_until_its_holder_is_killed(tmp_path, project_root):
    command = [sys.executable, "-c", HOLD_LOCK_SCRIPT, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=project_root, text=True, **pipes) as process:
        assert process.stdout.readline() == "locked\n"
        with pytest.raises(OutputExistsError, match="in use"), lock_directory(tmp_path):
            pass
        with lock_directory(tmp_path, "other_scope"):
            process.kill()
    with lock_directory(tmp_path):
        pass
