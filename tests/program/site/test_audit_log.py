import concurrent.futures

import pytest

from program.site import audit_log
from program.site.audit_log import Entry
from program_logic.errors import UserError


@pytest.fixture
def log(tmp_path):
    for entry in (
        Entry("a", step="hello", bytes=1),
        Entry("a", "job", "round", 30, 10),
        Entry("a", "job", "round", 12, 10),
        Entry("a", "job", "round", 3, 2, "refused", "min_rows"),
    ):
        audit_log.append(tmp_path / "log", entry)
    return tmp_path / "log"


def test_it_is_summed_up_by_job(log):
    _, job = audit_log.summarise(log)["jobs"]
    expected = {"job": "job", "bytes": 22, "fewest_rows": 12, "allowed": {"round": 2}, "refused": {"min_rows": 1}}
    assert {name: job[name] for name in expected} == expected


def test_any_line_that_is_removed_changed_repeated_or_moved_shows(log):
    lines = log.read_text().splitlines(keepends=True)
    for at, line in enumerate(lines):
        for instead in ([], [line.replace('"a"', '"b"')], [line, line], [line[:-9]], [lines[at - 1]]):
            log.write_text("".join([*lines[:at], *instead, *lines[at + 1 :]]))
            with pytest.raises(UserError):
                audit_log.summarise(log)
    log.write_text("".join(lines[:-1]))
    with pytest.raises(UserError, match="has lost lines"):  # Going on would cover the gap.
        audit_log.append(log, Entry("a"))
    log.with_name("log.head").unlink()
    with pytest.raises(UserError, match="is missing"):
        audit_log.summarise(log)


def test_it_goes_on_after_a_crash_at_any_point_of_a_write(log):
    head, before = log.with_name("log.head").read_bytes(), log.read_bytes()
    audit_log.append(log, Entry("b"))
    after = log.read_bytes()
    for size in (len(before), len(before) + 20, len(after)):
        log.write_bytes(after[:size])
        log.with_name("log.head").write_bytes(head)
        audit_log.append(log, Entry("c"))
        assert audit_log.summarise(log)["lines"] == 5 + (size == len(after))


def test_several_writers_keep_one_chain(log):
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: audit_log.append(log, Entry(str(n))), range(40)))
    assert audit_log.summarise(log)["lines"] == 44
