import signal
import stat

import attrs
import pytest

from program.outputs import checkpoint_files
from program.outputs.folder import open_folder
from program.outputs.record import RunRecord
from program_logic import errors

RECORD = RunRecord({"seed": 0, "labels": (-1, 1)}, {"a": 10, "b": 20, "c": None}, {"t": 5}, {"width": 4})


def save(path, *versions):
    (path / "checkpoints").mkdir(exist_ok=True)
    for version in versions:
        checkpoint_files.write(checkpoint_files.path_of(path / "checkpoints", version), [version], RECORD.to_bytes())


def contents(path):
    return {entry: entry.is_file() and entry.read_bytes() for entry in path.rglob("*")}


def test_a_new_folder_has_no_facts_and_private_checkpoints(tmp_path):
    with open_folder(tmp_path / "a" / "b") as folder:
        assert folder.saved_facts(RECORD, 10) is None
        assert not folder.is_finished(10)
        assert stat.S_IMODE(folder.checkpoints.stat().st_mode) == 0o700


def test_the_name_may_start_at_home_but_be_no_url_or_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with open_folder("~/run") as folder:
        assert folder.path == tmp_path / "run"
    (tmp_path / "file").touch()
    for name, cause in (("store://run", "is a URL"), ("file", "is a file")):
        with pytest.raises(errors.UserError, match=cause), open_folder(name):
            pass


def test_a_second_opening_is_refused_until_the_first_ends(tmp_path):
    with open_folder(tmp_path), pytest.raises(errors.UserError, match="in use by another run"), open_folder(tmp_path):
        pass
    with open_folder(tmp_path) as folder:
        assert folder.saved_round is None


@pytest.mark.parametrize(
    "name",
    [
        "notes.txt",
        "model/saved_model.pb",
        "metrics/train.csv",
        "checkpoints",
        "checkpoints/ckpt-1.index",
        "checkpoints/program_state_3/saved_model.pb",
    ],
)
def test_a_folder_with_other_files_is_refused_untouched(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(errors.UserError, match=f"is not empty .'{name.split('/')[0]}"), open_folder(tmp_path):
        pass
    assert contents(tmp_path) == before


def test_a_privacy_ledger_from_before_the_first_checkpoint_is_left_alone(tmp_path):
    (tmp_path / "checkpoints" / "privacy").mkdir(parents=True)
    (tmp_path / "checkpoints" / "privacy" / "ledger").write_text("spent")
    (tmp_path / ".gitignore").write_text("*")
    before = contents(tmp_path)
    with open_folder(tmp_path):
        assert contents(tmp_path) == before


def test_a_damaged_checkpoint_is_set_aside_each_time(tmp_path, warnings_logged):
    save(tmp_path, 9)
    for junk in (b"first", b"second"):
        (tmp_path / "checkpoints" / "program_state_10").write_bytes(junk)
        with open_folder(tmp_path) as folder:
            assert folder.saved_round == 9
    assert sorted(path.read_bytes() for path in folder.checkpoints.glob("damaged_*")) == [b"first", b"second"]
    assert "set aside as damaged_program_state_10; going on from round 9" in warnings_logged[0]


@pytest.mark.parametrize("name", ["program_state_0", "damaged_program_state_0"])
def test_with_no_readable_checkpoint_the_run_never_starts_again(tmp_path, name):
    save(tmp_path)
    (tmp_path / "checkpoints" / name).write_bytes(b"junk")
    before = contents(tmp_path)
    with pytest.raises(errors.UserError, match=r"no checkpoint in .* can be read"), open_folder(tmp_path):
        pass
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("changes", "total", "message"),
    [
        ({"settings": {"seed": 1, "labels": [-1, 1]}}, 10, "`seed` was 0, and is now 1"),
        ({"settings": {**RECORD.settings, "l2": 0.5}}, 10, "`l2` was not set, and is now 0.5"),
        ({"train": {"a": 10, "c": 1}}, 10, "training clients missing: 'b'"),
        ({"train": {"a": 10, "b": 21, "c": 1}}, 10, "training clients changed in size: 'b'"),
        ({"test": dict.fromkeys("tuvwxy")}, 10, "test clients new: 'u', 'v', 'w' and 2 more"),
        ({}, 9, "`total_rounds` is 9, and the run has reached round 10"),
    ],
)
def test_a_refusal_names_the_difference_and_nothing_else(tmp_path, changes, total, message):
    save(tmp_path, 10)
    with pytest.raises(errors.UserError) as raised, open_folder(tmp_path) as folder:
        folder.saved_facts(attrs.evolve(RECORD, **changes), total)
    assert str(raised.value).splitlines()[1:-1] == [f"  {message}"]


def test_more_rounds_and_sizes_out_of_sight_are_no_difference(tmp_path):
    save(tmp_path, 10)
    with open_folder(tmp_path) as folder:
        wanted = attrs.evolve(RECORD, train={"a": None, "b": 20, "c": 30}, facts={})
        assert folder.saved_facts(wanted, 50) == {"width": 4}


@pytest.mark.parametrize(
    ("total", "every", "kept"),
    [(3, 1, [20, 30, 35]), (0, 20, [0, 20, 35]), (2, 20, [20, 35]), (0, 1, [0, 10, 20, 30, 35]), (1, 1, [35])],
)
def test_pruning(tmp_path, total, every, kept):
    save(tmp_path, 0, 10, 20, 30, 35)
    checkpoint_files.prune(tmp_path / "checkpoints", total, every)
    assert checkpoint_files.versions(tmp_path / "checkpoints") == kept


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_at_once_before_training(tmp_path, number, warnings_logged):
    with pytest.raises(SystemExit) as raised, open_folder(tmp_path):
        signal.raise_signal(number)
    assert raised.value.code == 128 + number
    assert "run the same command again" in warnings_logged[0]


def test_during_training_only_a_second_signal_stops_at_once(tmp_path):
    polls = []
    with pytest.raises(SystemExit), open_folder(tmp_path) as folder:
        for _ in range(3):
            polls.append(folder.stop_request.poll())
            signal.raise_signal(signal.SIGINT)
    assert polls == [False, True]
