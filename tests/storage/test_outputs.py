import os
from pathlib import Path

import pytest

from fsslab import InputError
from fsslab.storage.outputs import MANIFEST_NAME, OutputDirectory, create_file_name


def test_only_unmodified_outputs_are_replaced(tmp_path):
    path = tmp_path / "nested/table.csv"
    OutputDirectory(tmp_path).write_text(path, "first")
    OutputDirectory(tmp_path).write_text(path, "second")
    assert path.read_text() == "second"
    status = path.stat()
    path.write_text("edited")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(InputError, match=r"table\.csv .* edited since"):
        OutputDirectory(tmp_path).write_text(path, "third")
    OutputDirectory(tmp_path).remove_unmodified([path])
    assert path.read_text() == "edited"


@pytest.mark.parametrize("create_entry", [Path.touch, Path.mkdir, lambda path: path.symlink_to("missing")])
def test_foreign_entry_created_during_a_write_is_not_replaced(tmp_path, create_entry):
    path = tmp_path / "table.csv"
    with pytest.raises(InputError, match="did not write"), OutputDirectory(tmp_path).write(path) as temporary_path:
        temporary_path.write_text("new")
        create_entry(path)
    assert list(tmp_path.iterdir()) == [path]


def test_directory_survives_an_interrupted_write_and_a_move(tmp_path, monkeypatch):
    outputs = OutputDirectory(tmp_path / "before")
    outputs.write_text(outputs.path / "a.txt", "first")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            outputs, "_record_checksum", lambda *args, record=outputs._record_checksum: record(*args) or 1 / 0
        )
        outputs.write_text(outputs.path / "a.txt", "second")
    with (outputs.path / MANIFEST_NAME).open("a") as stream:
        stream.write('\n["trunc')
    outputs = OutputDirectory(outputs.path.rename(tmp_path / "after"))
    outputs.write_text(outputs.path / "a.txt", "third")
    assert OutputDirectory(outputs.path).is_unmodified(outputs.path / "a.txt")


def test_compaction_bounds_the_manifest(tmp_path):
    outputs = OutputDirectory(tmp_path)
    for version in range(10):
        outputs.write_text(tmp_path / "a.txt", str(version))
    outputs.compact_manifest()
    assert len((tmp_path / MANIFEST_NAME).read_text().splitlines()) == 2
    assert OutputDirectory(tmp_path).is_unmodified(tmp_path / "a.txt")


def test_long_names_are_shortened_and_stay_distinct():
    names = {create_file_name("é" * 125 + ending, "_mask.png") for ending in "ab"}
    assert len(names) == 2
    assert all(len(name.encode()) <= 255 and name.endswith("_mask.png") for name in names)
