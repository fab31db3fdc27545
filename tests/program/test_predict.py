import bz2
import csv
import gzip
import lzma

import numpy as np
import pytest
import yaml
from sklearn import datasets

from program import predict
from program_logic import errors
from program_logic.data.features.feature_config import parse_feature_config
from program_logic.data.features.features import Features
from program_logic.data.svmlight import streaming
from program_logic.models import alignment, serving
from program_logic.models.model import Model, ModelSpec, Weights
from program_logic.models.released import label_column, prediction

LOGGED = """
- {name: qid, trainable: false, log_at_inference: true, serving_info: {required: false}}
- {name: title, node_name: "=title", trainable: false, log_at_inference: true}
- {name: f_1-2, log_at_inference: true}
- {name: n, dtype: int64, trainable: false, log_at_inference: true, serving_info: {default_value: -1}}
"""
TABLE = np.float32([[0, 0, 0], [1, -1, 0.5], [-2, 3, 1], [0.25, 0, -1]])
CLEAN = b"1 1:2\n\n# note\n2:1 3:4\n0,2 qid:7\n"


def release(folder, task, labels=(), **settings):
    spec = ModelSpec(task, len(TABLE), labels)
    weights = Weights((TABLE[:, : spec.units], np.zeros(spec.units, np.float32)), (np.zeros(0, np.float32),))
    serving.export_model(folder, Model(spec, Features(**settings)), weights)
    return str(folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return release(tmp_path_factory.mktemp("model"), "ranking", config=parse_feature_config(yaml.safe_load(LOGGED)))


@pytest.fixture(scope="module")
def predictor(model):
    return prediction.Predictor(model)


@pytest.fixture
def score(predictor, tmp_path):
    def table(content, using=predictor):
        (tmp_path / "data").write_bytes(content)
        parts = []
        count = using.write_csv(str(tmp_path / "data"), parts.append)
        rows = list(csv.reader(b"".join(parts).decode().splitlines()))
        assert count == len(rows) - 1
        return rows

    return table


def test_each_example_gets_a_row_with_its_logged_fields(score):
    assert score(CLEAN + b'1:0.1 2:16777215 # n=90071992547409931 title="a, b"') == [
        ["line", "prediction", "score", "qid", "'=title", "f_1", "f_2", "n", "rank"],
        ["1", "2", "2", "", "", "2", "0", "-1", "1"],
        ["4", "-1", "-1", "", "", "0", "1", "-1", "2"],
        ["5", "0", "0", "7", "", "0", "0", "-1", "1"],
        ["6", "-33554430", "-33554430", "", "a, b", "0.1", "16777215", "90071992547409931", "3"],
    ]


@pytest.mark.parametrize(
    "change",
    [
        gzip.compress,
        bz2.compress,
        lzma.compress,
        bytes.strip,
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\r"),
    ],
)
def test_a_file_saved_another_way_scores_the_same(score, change):
    assert score(change(CLEAN)) == score(CLEAN)


def test_an_empty_file_gives_the_header(score):
    assert score(b"") == score(CLEAN)[:1]


def test_a_count_header_is_no_row_and_is_checked(score):
    assert [row[:2] for row in score(b"\xef\xbb\xbf2 4 3\r\n0,2 1:1\r\n1 3:4")[1:]] == [["2", "1"], ["3", "1"]]
    with pytest.raises(errors.DataError, match=r"data:1: .*count header"):
        score(b"3 4 3\n0,2 1:1\n")


def test_ids_and_placeholders_stand_where_labels_do(score):
    heads = [b"?", b"case-17", b" NA", "é,7".encode(), b"-1", b"0, 2", b"\xef\xbb\xbfx", b""]
    assert [row[1] for row in score(b"".join(head + b" 1:2\n" for head in heads) + b"? qid:3\nid7 #\n")[1:]] == [
        *"2" * len(heads),
        "0",
        "0",
    ]
    for line in b"a,b,c", b"a 1 2", b"a\t1\t2":
        with pytest.raises(errors.DataError, match="data:1: "):
            score(line)


@pytest.fixture(scope="module")
def weighted_model(tmp_path_factory):
    return release(tmp_path_factory.mktemp("weighted"), "ranking", weighted_labels=True)


def test_a_weight_after_the_label_is_never_taken_for_a_feature(score, model, weighted_model):
    weighted, bare = b"1:3 1:2\n2:0.5 3:4\n", b"1:2\n3:4\n"
    as_trained = prediction.Predictor(weighted_model)
    for content, using in [
        (weighted, as_trained),
        (b"1 1:2\n? 3:4\n", as_trained),
        (weighted, prediction.Predictor(model, weighted_labels=True)),
        (bare, prediction.Predictor(weighted_model, weighted_labels=False)),
    ]:
        assert [row[1] for row in score(content, using)[1:]] == ["2", "1"]
    with pytest.raises(errors.DataError, match=r"seem to begin with LABEL:WEIGHT.*`weighted_labels`"):
        score(weighted)
    with pytest.raises(errors.DataError, match="seem to begin with a feature"):
        score(bare, as_trained)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"0:1 5:1\n1:3 7:1", True),
        (b"0:1 1:0.5 2:1\n1:1 1:0.2 2:1", True),
        (b"0:1 5:1\n1:1 7:1", None),  # A category in columns 0 and 1.
        (b"0:0.5 1:2 2:1\n1:3 2:1", None),
        (b"0:1 5:1\n3:1 7:1", False),
        (b"0:0.5 1:2\n" * 10, False),
        (b"1 0:1 5:1", None),
    ],
)
def test_weights_are_told_from_features_only_where_that_is_plain(text, expected):
    assert label_column.begins_with_weights(text.splitlines(), (0, 1)) is expected


def test_a_folder_is_scored_file_by_file_with_each_querys_ranks(weighted_model, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_BATCH_BYTES", 20)
    (tmp_path / "new").mkdir()
    (tmp_path / "new/=a.svm").write_text("0 qid:x 1:1\n0 qid:y 1:5\n0 qid:x 1:3\n0 qid:x 1:1\n")
    (tmp_path / "new/b.svm").write_text("0 1:1\n0 1:2\n0 1:-1\n")
    (tmp_path / "new/b.svm.query").write_text("2\n1\n")
    assert predict.predict(weighted_model, str(tmp_path / "new"), str(tmp_path / "out.csv")) == 7
    with open(tmp_path / "out.csv") as stream:
        rows = [" ".join(row[name] for name in ("file", "line", "qid", "rank")) for row in csv.DictReader(stream)]
    assert rows == [
        *("'=a.svm " + row for row in ["1 x 2", "2 y 1", "3 x 1", "4 x 3"]),
        "b.svm 1 1 2",
        "b.svm 2 1 1",
        "b.svm 3 2 1",
    ]


def test_a_file_that_does_not_fit_the_model_stops_unless_that_is_ignored(score, tmp_path):
    spec = ModelSpec("regression", 4, outline=alignment.outline(np.arange(1, 4), np.full(3, 50), 50, Features()))
    model = Model(spec)
    serving.export_model(tmp_path / "model", model, model.initial_weights())
    strict, lenient = (prediction.Predictor(tmp_path / "model", ignore_mismatch=ignore) for ignore in (False, True))
    assert len(score(b"? 1:1 2:1 3:1\n" * 20, strict)) == 21
    for line, cause in (
        (b"0:1 1:1 2:1", "shifted down"),
        (b"2:1 3:1 4:1", "shifted up"),
        (b"70:1", "none of the model's"),
    ):
        with pytest.raises(errors.DataError, match=f"data: .*{cause}.*`on_mismatch=ignore`"):
            score(b"? %s\n" % line * 20, strict)
        assert len(score(b"? %s\n" % line * 20, lenient)) == 21


def test_text_stays_text_in_a_spreadsheet(score):
    titles = [b"=1+1", b"+1", b"-1", b"@SUM(A1)", b'" =1"', b"'tis", b'5"x', b"caf\xe9", b"a-b"]
    rows = score(b"".join(b"1 # title=%s\n" % title for title in titles))
    assert [row[4] for row in rows[1:]] == [
        "'=1+1",
        "'+1",
        "'-1",
        "'@SUM(A1)",
        "' =1",
        "''tis",
        '5"x',
        "caf\ufffd",
        "a-b",
    ]


def test_a_file_of_many_batches_keeps_its_order_and_line_numbers(score, predictor, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_BATCH_BYTES", 500)
    monkeypatch.setattr(predictor, "_most_rows", 3)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 4)) * (rng.random((1000, 4)) < 0.7)
    datasets.dump_svmlight_file(x, np.ones(1000), str(tmp_path / "dumped"))
    content = (tmp_path / "dumped").read_bytes().replace(b"\n", b"\r\n\r\n")
    rows = score(content)[1:]
    assert [int(row[0]) for row in rows] == list(range(1, 2000, 2))
    assert [float(row[1]) for row in rows] == pytest.approx(x @ TABLE[:, 0], abs=1e-5)
    with pytest.raises(errors.DataError, match=r"data:2001: the field n is not a whole number"):
        score(content + b"1 # n=x\n" + content + b"1 bad")


@pytest.mark.parametrize(
    ("task", "labels", "expected"),
    [
        ("multiclass", (-1, 0.5, 3), [["score_-1", "score_0.5", "score_3"], ["-1", "0.5", "-1"]]),
        ("multilabel", (0, 2, 5), [["score_0", "score_2", "score_5"], ["0 5", "2", ""]]),
    ],
)
def test_predictions_are_in_the_users_labels(score, tmp_path, task, labels, expected):
    config = parse_feature_config(yaml.safe_load(LOGGED.replace("f_1-2, log_at_inference: true", "f_1")))
    folder = release(tmp_path / "model", task, labels, config=config, required_fields_only=True)
    header, *rows = score(CLEAN + b"# n=unparsed\n", prediction.Predictor(folder))
    assert [header[2:], [row[1] for row in rows]] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + b"1 2:secret\n", "data.svm:6: a value is not a number$"),
        (gzip.compress(CLEAN, mtime=0)[:-5], "truncated"),
    ],
)
def test_a_fault_leaves_the_earlier_output_as_it_was(model, tmp_path, content, message):
    (tmp_path / "data.svm").write_bytes(content)
    (tmp_path / "out.csv").write_text("earlier")
    with pytest.raises(errors.DataError, match=message):
        predict.predict(model, str(tmp_path / "data.svm"), str(tmp_path / "out.csv"))
    assert (tmp_path / "out.csv").read_text() == "earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.svm", "out.csv"]


@pytest.mark.parametrize(
    ("data", "output", "message"),
    [
        ("absent", "out", "missing"),
        (".", "data", "one of the files in --data"),
        ("data", ".", "not an ordinary file"),
        ("data", "data", "same file"),
    ],
)
def test_wrong_paths_get_a_message(model, tmp_path, data, output, message):
    (tmp_path / "data").write_bytes(CLEAN)
    with pytest.raises(errors.UserError, match=message):
        predict.predict(model, str(tmp_path / data), str(tmp_path / output))
    assert (tmp_path / "data").read_bytes() == CLEAN
