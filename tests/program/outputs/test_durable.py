import contextlib
import itertools
import os
import stat

import pytest

from program.outputs import durable


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_file_keeps_its_old_content_when_the_block_fails(tmp_path):
    durable.write_file(tmp_path / "a", b"old")
    with pytest.raises(ZeroDivisionError), durable.replacing_file(tmp_path / "a") as stream:
        stream.write(b"new")
        raise ZeroDivisionError
    assert (tmp_path / "a").read_bytes() == b"old"
    assert names(tmp_path) == ["a"]


def test_a_private_file_is_private_while_it_is_written(tmp_path):
    with durable.replacing_file(tmp_path / "secret", mode=0o600):
        (temporary,) = tmp_path.iterdir()
        assert stat.S_IMODE(temporary.stat().st_mode) == 0o600


def test_a_folder_is_replaced_whole(tmp_path):
    for name in ("first", "second"):
        with durable.replacing_folder(tmp_path / "model") as folder:
            (folder / name).write_text(name)
    assert names(tmp_path) == ["model"]
    assert names(tmp_path / "model") == ["second"]


def test_a_failed_write_names_the_path(tmp_path):
    with pytest.raises(durable.WriteError, match=r"cannot write .*absent/a: No such file"):
        durable.write_file(tmp_path / "absent" / "a", b"")


def test_only_our_leftovers_are_cleared(tmp_path):
    (tmp_path / ".mine.tmp").touch()
    unfinished = durable.replacing_folder(tmp_path / "model")
    (unfinished.__enter__() / "weights").touch()
    assert len(names(tmp_path)) == 2
    durable.clear_leftovers(tmp_path)
    assert names(tmp_path) == [".mine.tmp"]


@pytest.mark.parametrize("fatal", range(5))
def test_an_update_keeps_other_files_wherever_it_is_killed(tmp_path, monkeypatch, fatal):
    def update(text):
        durable.clear_leftovers(tmp_path)
        with durable.updating_folder(tmp_path / "model") as folder:
            (folder / "inner").mkdir()
            (folder / "inner" / "ours").write_text(text)

    def replace(*paths, real=os.replace):
        if next(renames) >= fatal:
            raise KeyboardInterrupt
        real(*paths)

    update("first")
    for name in ("notes", "inner/notes"):
        (tmp_path / "model" / name).write_text("mine")
    renames = itertools.count()
    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(os, "replace", replace)
        update("second")
    update("third")
    files = {str(path.relative_to(tmp_path)): path.read_text() for path in tmp_path.rglob("*") if path.is_file()}
    assert files == {"model/notes": "mine", "model/inner/notes": "mine", "model/inner/ours": "third"}
