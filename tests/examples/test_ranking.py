import csv
import json
import subprocess
import sys

import numpy as np
import pytest
from sklearn import metrics


def test_the_ranking_example_learns_from_the_query_text(tmp_path, pytestconfig):
    command = [sys.executable, "examples/ranking/run.py", tmp_path]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    assert list(rows[0]) == ["line", "prediction", "score", "qid", "query_text", "product", "rank"]
    relevance = np.float64([line.split()[0] for line in (tmp_path / "test.svm").read_text().splitlines()])
    scores = np.float64([row["score"] for row in rows])
    ndcg = metrics.ndcg_score(2 ** relevance.reshape(-1, 8) - 1, scores.reshape(-1, 8), k=10)
    assert ndcg > 0.95
    assert json.loads((tmp_path / "out" / "summary.json").read_text())["test"]["ndcg_at_10"] == pytest.approx(
        ndcg, abs=1e-4
    )
