import json
import subprocess
import sys

import pytest

from program import flags, stats
from program_logic import DataError, UserError


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    for client in range(60):
        (folder / f"{client}.svm").write_text("+1 3:1 7:2\n-1 3:-1\n-1.0 3:1 5:0\n")
    (folder / "rare.svm").write_text("4321 8765:1\n" * 100)
    (folder / "bad.svm").write_text("1 3:1\n1 3:x\n")
    return folder


def describe(data, *words):
    return stats.describe(flags.parse(stats.Options, [f"--data={data}", *words]))


def test_the_command_prints_json(data):
    command = [sys.executable, "-m", "program.stats", f"--data={data}", "--top=2", "--on_bad_client=skip"]
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout) == {
        "clients": 61,
        "skipped_clients": 1,
        "rows": 280,
        "non_zeros": 340,
        "highest_index": 8765,
        "features_used": 3,
        "label_counts": {"-1": 120, "1": 60, "4321": 100},
        "commonest_features": {"f_3": 180, "f_8765": 100},
    }


def test_a_bad_file_is_named(data):
    with pytest.raises(DataError, match=r"bad\.svm:2: "):
        describe(data)


@pytest.mark.parametrize(
    ("words", "domain", "counts"),
    [
        (["--dp_delta=1e-9"], "open", {"-1": 120, "1": 60}),
        (["--dp_delta=1e-9", "--histogram=features"], "open", {"f_3": 180, "f_7": 60}),
        (["--labels=1,2"], "closed", {"1": 60, "2": 0}),
        (["--num_features=3"], "closed", {"f_0": 0, "f_1": 0, "f_2": 0, "f_3": 180}),
    ],
)
def test_a_private_histogram_is_all_that_is_shown(data, caplog, words, domain, counts):
    found = describe(data, "--dp_epsilon=400", *words)
    assert (found["domain"], found["clients"]) == (domain, 62)
    assert found["counts"] == pytest.approx(counts, abs=12)
    assert not {"rows", "non_zeros", "highest_index", "skipped_clients"} & set(found)
    assert "bad.svm" not in caplog.text


def test_a_private_flag_without_epsilon_never_prints_exact_figures(data):
    with pytest.raises(UserError, match="needs --dp_epsilon"):
        describe(data, "--dp_delta=1e-6")


@pytest.mark.parametrize(
    ("texts", "message"), [(["1 1:1 2:1 3:1\n", "1 0:1 1:1 2:1\n"], "shifted"), (["1:3 2:1\n"], "weighted_labels")]
)
def test_files_that_would_mislead_training_are_named(tmp_path, texts, message):
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.svm").write_text(text * 20)
    with pytest.raises(DataError, match=message):
        describe(tmp_path)
