import bz2
import collections
import itertools
import subprocess
import sys

import pytest

from program import flags, partition
from program_logic import errors
from program_logic.data.population import listing
from program_logic.data.svmlight import streaming

ROWS = [b"%s %d:0.50  # row \xe9\r\n" % ([b"1", b"+1", b"-1", b"-1.0"][n // 150], n) for n in range(600)]


@pytest.fixture
def split(tmp_path, monkeypatch):
    """Partitions some text, and gives {relative path: lines}."""
    monkeypatch.setattr(streaming, "_BATCH_BYTES", 4000)
    monkeypatch.setattr(partition, "_BUFFER_BYTES", 6000)
    outputs = (tmp_path / f"out{n}" for n in itertools.count())

    def split(text, *arguments):
        (tmp_path / "all.svm").write_bytes(text)
        output = next(outputs)
        words = [f"--input={tmp_path / 'all.svm'}", f"--output_dir={output}", *arguments]
        partition.partition(flags.parse(partition.Options, words))
        files = sorted(path for path in output.rglob("*") if path.is_file())
        return {str(path.relative_to(output)): path.read_bytes().splitlines(keepends=True) for path in files}

    return split


def all_rows(clients):
    return sorted(itertools.chain(*clients.values()))


def test_random_is_even_seeded_and_keeps_every_row_unchanged(split):
    text = b"\xef\xbb\xbf600 600 2\r\n# note\r\n\r\n" + b"".join(ROWS)
    clients = split(bz2.compress(text), "--num_clients=7")
    assert all_rows(clients) == sorted(ROWS)
    assert list(clients) == [f"client_0000{n}.svm" for n in range(7)]
    assert {len(rows) for rows in clients.values()} == {85, 86}
    assert split(text, "--num_clients=7") == clients != split(text, "--num_clients=7", "--seed=1")


def test_a_test_part_is_held_out(split):
    clients = split(b"".join(ROWS), "--num_clients=3", "--test_fraction=0.25")
    assert all_rows(clients) == sorted(ROWS)
    sizes = {f"{part}/client_0000{n}.svm": size for part, size in [("train", 150), ("test", 50)] for n in range(3)}
    assert {name: len(rows) for name, rows in clients.items()} == sizes


def test_dirichlet_skews_labels_by_value_and_leaves_no_client_empty(split):
    def purity(alpha):
        clients = split(b"".join(ROWS), "--num_clients=20", f"--alpha={alpha}")
        assert all_rows(clients) == sorted(ROWS) and len(clients) == 20
        labels = [collections.Counter(float(row.split()[0]) for row in rows) for rows in clients.values()]
        return sum(max(counts.values()) for counts in labels) / len(ROWS)

    assert purity(0.02) > 0.9 and purity(1000) < 0.65


def test_queries_stay_whole_even_when_their_rows_are_apart(split):
    rows = [b"1 qid:q%d %d:1\n" % (n % 40, n) for n in range(600)]
    clients = split(b"".join(rows), "--num_clients=4", "--test_fraction=0.2")
    assert all_rows(clients) == sorted(rows)
    queries = [len({row.split()[1] for row in rows}) for rows in clients.values()]
    assert queries == [2] * 4 + [8] * 4


def test_a_lightgbm_side_file_becomes_qids(split, tmp_path):
    (tmp_path / "all.svm.query").write_bytes(b"\xef\xbb\xbf2\r\n3\r\n\r\n")
    clients = split(b"2 1:1\n0  2:1 # x\n1#y\n12:1\n1,2\t3:1", "--num_clients=2")
    assert sorted(clients.values()) == [
        [b"1 qid:2#y\n", b" qid:2 12:1\n", b"1,2 qid:2\t3:1\n"],
        [b"2 qid:1 1:1\n", b"0 qid:1  2:1 # x\n"],
    ]
    with pytest.raises(errors.DataError, match="more rows than the data has"):
        split(b"1 1:1\n" * 4, "--num_clients=2")
    with pytest.raises(errors.DataError, match=r"all.svm:6: the groups in .* end before this row"):
        split(b"1 1:1\n" * 6, "--num_clients=2")


@pytest.mark.parametrize("method", ["auto", "random", "dirichlet"])
def test_groups_and_weights_in_side_files_go_into_the_rows_whatever_the_method(split, tmp_path, method):
    (tmp_path / "all.svm.group").write_text("1\n2\n")
    (tmp_path / "all.svm.weight").write_text("3\n0.1\n1e-9\n")
    clients = split(b"2 1:1\n0 2:1 # x\n1, 2 3:1\n", "--num_clients=2", f"--method={method}")
    assert all_rows(clients) == [
        b"0 qid:2 cost:0.1 2:1 # x\n",
        b"1, 2 qid:2 cost:1e-09 3:1\n",
        b"2 qid:1 cost:3.0 1:1\n",
    ]
    (tmp_path / "all.svm.group").unlink()
    assert all_rows(split(b"2 qid:a 1:1\n" * 3, "--num_clients=1"))[0] == b"2 qid:a cost:0.1 1:1\n"
    with pytest.raises(errors.DataError, match="one line for each row"):
        split(b"1 1:1\n" * 4, "--num_clients=2")


def test_weights_after_labels_stay_with_their_labels(split, tmp_path):
    (tmp_path / "all.svm.query").write_text("2\n")
    text = b"1:3 2:1\n0:0.5 4:1\n"
    assert all_rows(split(text, "--num_clients=1", "--weighted_labels")) == [b"0:0.5 qid:1 4:1\n", b"1:3 qid:1 2:1\n"]
    with pytest.raises(errors.DataError, match="`weighted_labels`"):
        split(text, "--num_clients=1")


@pytest.mark.parametrize(("people", "held_out", "arguments"), [(30, 6, []), (30, 6, ["--num_clients=2"]), (4, 1, [])])
@pytest.mark.parametrize("seed", range(2))
def test_a_fields_value_is_in_one_part_only(split, people, held_out, arguments, seed):
    rows = [b"1 qid:%d 1:1 # person=p%d\n" % (n % 7, n % people) for n in range(300)]
    clients = split(b"".join(rows), "--field=person", "--test_fraction=0.2", f"--seed={seed}", *arguments)
    train, test = (
        {row.split()[-1] for name, held in clients.items() if name.startswith(part) for row in held}
        for part in ("train", "test")
    )
    assert not train & test and (len(train), len(test)) == (people - held_out, held_out)
    assert all_rows(clients) == sorted(rows)


def test_a_table_is_split_with_its_header_and_its_rows_as_written(tmp_path):
    header = b'id;"Site";y\r\n'
    rows = [b"%d;%s;%s\r\n" % (n, [b"North", b" north", b'"a\nb"'][n % 3], [b"yes", b"no"][n // 30]) for n in range(60)]
    (tmp_path / "all.csv").write_bytes(b"\xef\xbb\xbfTitle;;\r\n" + header + b";;\r\n" + b"".join(rows) + header)

    def split(name, *arguments):
        words = [f"--input={tmp_path / 'all.csv'}", f"--output_dir={tmp_path / name}", *arguments]
        partition.partition(flags.parse(partition.Options, words))
        return {path.name: path.read_bytes() for path in sorted((tmp_path / name).iterdir())}

    assert split("by_site", "--field=site") == {
        "client_North.csv": header + b"".join(row for n, row in enumerate(rows) if n % 3 < 2),
        "client_a%0Ab.csv": header + b"".join(rows[2::3]),
    }
    even = split("even", "--num_clients=4").values()
    assert all(text.startswith(header) and text.count(b"\r\n") == 16 for text in even) and len(even) == 4
    skewed = split("skewed", "--num_clients=6", "--alpha=0.01", "--label_column=Y").values()
    assert all(max(text.count(label) for text in skewed) >= 24 for label in (b";yes", b";no"))
    for content, message in (
        (b'a,b\n1,2\n3,"4\n', "all.csv:3: a quotation"),
        (b"a,b\n1,2,3\n", "all.csv:2: .*more cells"),
    ):
        (tmp_path / "all.csv").write_bytes(content)
        with pytest.raises(errors.DataError, match=message):
            split("bad", "--num_clients=2")
    (tmp_path / "all.csv").write_bytes(b"# misnamed\n1 1:1\n")
    assert split("svmlight", "--num_clients=1") == {"client_00000.svm": b"1 1:1\n"}


def test_a_field_names_clients_but_never_a_path(split, tmp_path):
    values = ["ann", "../../up", "/root", "..", "a b", "a%20b", "é", "", "README.md", "x" * 300, "x" * 301]
    rows = [f'1 1:1 # n={n} user = "{value}"\n'.encode() for n in range(2) for value in values]
    clients = split(b"".join(rows), "--field=user")
    assert sorted(clients.values()) == sorted(rows[n :: len(values)] for n in range(len(values)))
    assert "client_ann.svm" in clients and not any("/" in name for name in clients)
    assert len(listing.list_clients(tmp_path / "out0")) == len(values)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["all.svm", "out0"]

    folded = split(b"".join(rows), "--field=user", "--num_clients=3")
    assert sorted(len({row.partition(b"user")[2] for row in rows}) for rows in folded.values()) == [3, 4, 4]


@pytest.mark.parametrize(
    "text, arguments, message",
    [
        (b"1 1:1\n" * 2000 + b"1 1:x\n", [], "all.svm:2001: a value is not a number"),
        (b"# nothing\n", [], "has no rows"),
        (b"1 qid:1\n1 1:1\n", [], "all.svm:2: the row has no qid"),
        (b"1 # user=a\n1 1:1\n", ["--field=user"], "all.svm:2: .*field user is missing"),
        (b"1 # user=\xe9\n", ["--field=user"], "all.svm:1: the field user is not UTF-8"),
        (b"0.5 1:1\n", ["--method=dirichlet"], "all.svm:1: .*needs classes"),
        (b"1 1:1\n", ["--test_fraction=0.5"], "a part is empty"),
        (b"1 1:1\n", ["--test_fraction=20"], "below 1"),
        (b"1 1:1\n", ["--alpha=nan"], "above 0"),
        (b"1 1:1\n", ["--method=random", "--alpha=1"], "different methods"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failure_is_explained_and_leaves_nothing(text, arguments, message, split, tmp_path):
    with pytest.raises(errors.UserError, match=message):
        split(text, "--num_clients=2", *arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["all.svm"]


def test_the_command_fills_an_empty_folder_and_overwrites_nothing(tmp_path, pytestconfig):
    (tmp_path / "out").mkdir()
    flags = ["--input=/dev/stdin", f"--output_dir={tmp_path / 'out'}", "--num_clients=3"]

    def run():
        command = [sys.executable, "-m", "program.partition", *flags]
        return subprocess.run(command, input="1 1:1\n0 2:1", capture_output=True, text=True, cwd=pytestconfig.rootpath)

    first, second = run(), run()
    assert first.returncode == 0 and "2 rows in 2 clients" in first.stdout
    assert "enough for only 2 of the 3 clients" in first.stderr
    assert second.returncode == 1 and "is not an empty folder" in second.stderr
    assert sorted(path.read_text() for path in (tmp_path / "out").iterdir()) == ["0 2:1\n", "1 1:1\n"]
