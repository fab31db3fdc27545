import numpy as np
import pytest
from tensorboard.backend.event_processing import event_file_loader

from program.outputs import durable
from program.outputs.metric_files import CsvFile, EventFile
from program_logic import errors


def add(file, after, rounds):
    file.rewind(after)
    for number in rounds:
        file.add(number, {"loss": np.float32(number / 10)})
    file.flush()


def test_csv_is_mended_wherever_it_was_cut(tmp_path):
    path = tmp_path / "train.csv"
    add(CsvFile(path), 0, range(1, 13))
    whole = path.read_bytes()
    assert whole.startswith(b"round,loss\n1,0.1\n2,0.2\n")
    for covered, start in ((0, 0), (9, whole.index(b"10,"))):
        for cut in range(start, len(whole)):
            for tail in (b"", b"\0\0\0\n11,1.1\n"):
                path.write_bytes(whole[:cut] + tail)
                add(CsvFile(path), covered, range(covered + 1, 13))
                assert path.read_bytes() == whole


def test_events_are_mended_wherever_they_were_cut(tmp_path):
    file = EventFile(tmp_path)
    add(file, 0, [1, 2])
    start = file.path.stat().st_size
    add(file, 2, [3, 4])
    whole = file.path.read_bytes()
    for cut in range(start, len(whole) + 1, 3):
        file.path.write_bytes(whole[:cut] + bytes(cut % 2 * 20))
        add(EventFile(tmp_path), 2, [3, 4])
        events = event_file_loader.LegacyEventFileLoader(str(file.path)).Load()
        assert [(event.step, round(event.summary.value[0].simple_value, 3)) for event in events] == [
            (1, 0.1),
            (2, 0.2),
            (3, 0.3),
            (4, 0.4),
        ]


def test_metrics_may_come_and_go(tmp_path):
    file = CsvFile(tmp_path / "a.csv")
    file.rewind(0)
    for number, row in enumerate([{"a": 1}, {"b,c": 2, "a": 3}, {"b,c": 4}], 1):
        file.add(number, row)
    file.flush()
    assert file.path.read_text() == 'round,a,"b,c"\n1,1,\n2,3,2\n3,,4\n'


def test_a_csv_saved_by_a_spreadsheet_keeps_its_rows(tmp_path):
    path = tmp_path / "train.csv"
    path.write_bytes(b"\xef\xbb\xbfround,loss\r\n1,0.1\r\n2,0.2\r\n")
    add(CsvFile(path), 1, [2])
    assert path.read_text("utf-8-sig") == "round,loss\n1,0.1\n2,0.2\n"
    path.write_bytes(b"round;loss\n1;0,1\n")
    with pytest.raises(errors.UserError, match="does not begin with the column 'round'"):
        CsvFile(path).rewind(1)
    assert path.read_bytes() == b"round;loss\n1;0,1\n"


def test_nothing_is_called_durable_after_rows_were_lost(tmp_path):
    file = CsvFile(tmp_path / "a.csv")
    file.rewind(0)
    file.add(1, {"loss": 1})
    file.path.mkdir()
    with pytest.raises(durable.WriteError):
        file.write()
    file.path.rmdir()
    with pytest.raises(durable.WriteError, match="an earlier write"):
        file.flush()
    add(file, 0, [1])
    assert file.path.read_text() == "round,loss\n1,0.1\n"
