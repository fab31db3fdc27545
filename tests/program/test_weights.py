"""Row weights and side files, from the files to the scores."""

import csv

import pytest

import program
from program import evaluate, predict
from program_logic import errors

QUICK = {"model": "linear", "total_rounds": 60}


def write(folder, contents):
    folder.mkdir()
    for name, text in contents.items():
        (folder / name).write_text(text)
    return folder


def test_weights_after_labels_and_in_a_side_file_shape_the_model_and_its_scores(tmp_path):
    """The rows are equal, and the positives weigh three times as much, so the probability is 0.75."""
    contents = {"0.svm": "1:3 2:1\n0:1 2:1\n" * 50, "1.svm": "1 2:1\n0 2:1\n" * 50, "1.svm.weight": "3\n1\n" * 50}
    data, model = write(tmp_path / "train", contents), str(tmp_path / "run/model")
    with pytest.raises(errors.DataError, match="`weighted_labels`"):
        program.train(train_data=data, output_dir=tmp_path / "refused", **QUICK)
    program.train(train_data=data, output_dir=tmp_path / "run", weighted_labels=True, **QUICK)
    predict.predict(model, str(data), str(tmp_path / "scores.csv"))
    with (tmp_path / "scores.csv").open() as stream:
        assert [float(row["score_1"]) for row in csv.DictReader(stream)] == pytest.approx([0.75] * 200, abs=0.03)
    assert evaluate.evaluate(evaluate.Options(model=(model,), data=str(data)))["accuracy"] == pytest.approx(0.75)


def test_a_site_reads_the_groups_beside_its_files(serve, tmp_path):
    write(tmp_path / "site", {"0.svm": "0 1:1\n1 1:2\n2 1:3\n" * 10, "0.svm.group": "3\n" * 10})
    remote = {"runtime": "remote", "workers": f"a={serve(tmp_path / 'site').address}", "total_rounds": 2}
    assert program.train(train_data=".", output_dir=tmp_path / "run", **QUICK | remote)["task"] == "ranking"
