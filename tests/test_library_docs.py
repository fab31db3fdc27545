"""Runs the Python that the pages on the library and on checkpoints show."""

import pathlib
import re

import tensorflow_federated as tff

DOCS = pathlib.Path(__file__).parents[1] / "docs"


def run_examples(page):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL):
        exec(compile(block, page, "exec"), names)
    return names


def test_the_library_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples("library.md")["result"].round_number == 20
    assert len((tmp_path / "run" / "train.csv").read_text().splitlines()) == 21


def test_the_discard_rule_on_the_checkpoints_page():
    rule = run_examples("checkpoints.md")["too_few_rows"]
    outputs = (
        tff.learning.templates.LearningProcessOutput((), {"client_work": {"train": {"rows": n}}}) for n in (9, 100)
    )
    assert list(map(rule, outputs)) == ["it had only 9 rows", False]
