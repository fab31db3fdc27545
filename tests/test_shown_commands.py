"""Runs the commands that the README and the docs show. Those of install.md are run by .ci/run."""

import csv
import json
import pathlib
import subprocess

import numpy as np
import pytest


@pytest.fixture
def run_page(shown_commands, tmp_path, as_svmlight):
    """Runs a page's commands beside the files that the pages name, and gives what each printed."""
    x = np.random.default_rng(0).normal(size=(1200, 4)).round(2)
    lines = as_svmlight(x, np.where(x[:, 1] > 0, 1, -1)).splitlines(keepends=True)
    (tmp_path / "all.svm").write_text("".join(lines))
    table = (f"{row[0]},{row[1]},{'home' if row[1] > 0 else 'ward'}\n" for row in x)
    (tmp_path / "all.csv").write_text("Age,Dose,Outcome\n" + "".join(table))
    (tmp_path / "new.csv").write_text("Age,Dose\n0,2\n0,-2\n")
    (tmp_path / "DATA").mkdir()
    (tmp_path / "HELD_OUT").mkdir()
    (tmp_path / "HELD_OUT" / "test.svm").write_text("".join(lines[:100]))
    (tmp_path / "sample").symlink_to("DATA")
    for client in range(600):
        (tmp_path / "DATA" / f"{client}.svm").write_text("".join(lines[client::600]))

    def run(page, but=()):
        printed = []
        for command in shown_commands(page):
            if command[-1] not in but:
                done = subprocess.run(command, capture_output=True, text=True)
                assert done.returncode == 0, done.stderr
                printed.append(done.stdout)
        return printed

    return run


def summary(folder):
    return json.loads(pathlib.Path(folder, "summary.json").read_text())


def predictions():
    return [row["prediction"] for row in csv.DictReader(pathlib.Path("scores.csv").read_text().splitlines())]


def test_the_readme_goes_from_one_file_to_scores_and_so_does_the_serving_page(run_page):
    run_page("README.md", but=("demo", "test"))  # The demo has its own test.
    assert summary("out")["test"]["accuracy"] > 0.95
    assert predictions() == ["home", "ward"]
    pathlib.Path("new.csv").write_text("Dose,Age\n-2,0\n")
    run_page("docs/serving.md")
    assert predictions() == ["ward"]


def test_the_partition_page(run_page):
    run_page("docs/partition.md")
    assert summary("run")["test"]["rows"] == 240


def test_the_statistics_page(run_page):
    exact, labels, features = map(json.loads, run_page("docs/statistics.md"))
    assert (exact["rows"], len(exact["commonest_features"])) == (1200, 2)
    assert (labels["domain"], list(labels["counts"])) == ("closed", ["-1", "1"])
    assert (features["domain"], sorted(features["counts"])) == ("open", ["f_0", "f_1", "f_2", "f_3"])


def test_the_privacy_page(run_page):
    run_page("docs/privacy.md")
    assert 1.8 < summary("DIR")["privacy"]["epsilon"] <= 2


def test_the_plan_page(run_page):
    run_page("docs/plan.md")
    plain, secure = (pathlib.Path(plan, "map_reduce_form", "work.pb").read_bytes() for plan in ("plan", "secure-plan"))
    assert plain != secure
