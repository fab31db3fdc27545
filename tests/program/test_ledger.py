import pytest

from program.ledger import open_ledger
from program_logic import UserError
from program_logic.privacy.accounting import Mechanism

MECHANISM = Mechanism(1.2345678901234567, 0.1)


@pytest.fixture
def folder(tmp_path):
    ledger = open_ledger(tmp_path / "privacy", resuming=False)
    for question in "ab":
        ledger.charge(question, MECHANISM)
        ledger.settle(question, "first")
    return tmp_path / "privacy"


def test_only_the_owner_can_read_it(folder):
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600, 0o600]


def test_each_folder_has_its_own_secret_and_keeps_it(folder, tmp_path):
    draws = [open_ledger(path, False).randomness("a", "noise").random() for path in (folder, folder, tmp_path / "b")]
    assert draws[0] == draws[1] != draws[2]
    assert open_ledger(folder, True).randomness("a", "cohort").random() != draws[0]


def test_a_write_torn_at_any_byte_loses_nothing_once_repeated(folder):
    whole = (folder / "ledger.jsonl").read_bytes()
    for length in range(0, len(whole), 7):
        (folder / "ledger.jsonl").write_bytes(whole[:length])
        ledger = open_ledger(folder, resuming=True)
        for question in "ab":
            ledger.charge(question, MECHANISM)
            assert ledger.settle(question, "first")
        assert (folder / "ledger.jsonl").read_bytes() == whole
    assert ledger.events() == {MECHANISM: 2}
    assert not open_ledger(folder, resuming=True).settle("a", "another")


@pytest.mark.parametrize("resuming", [True, False])
@pytest.mark.parametrize("name", ["secret", "ledger.jsonl"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"\xff{\n")])
def test_a_loss_never_resets_the_budget(folder, name, damage, resuming):
    damage(folder / name)
    with pytest.raises(UserError, match="missing or damaged"):
        open_ledger(folder, resuming)
