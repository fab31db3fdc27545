import io
import logging
import sys
import types

from program.outputs import console


class Terminal(io.StringIO):
    def isatty(self):
        return True


def show(rounds, total):
    with console.showing_progress(rounds[0] - 1, total) as progress:
        for number in rounds:
            progress.evaluated(number, {"loss": 2.0, "accuracy": 0.75, "auc": 0.5})
            progress.trained(number, {"loss": 0.25, "rows": 9})


def test_a_terminal_gets_a_bar_with_the_loss_and_the_time_left(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(console, "time", types.SimpleNamespace(monotonic=iter([100.0, 102.0]).__next__))
    show([11, 12], total=50)
    last = sys.stderr.getvalue().split("\r")[-1]
    assert last.startswith("Round 12/50 |")
    assert last.rstrip().endswith("| loss 0.25; test accuracy 0.75; 01:16 left")


def test_a_log_gets_the_first_and_the_last_of_many_quick_rounds(monkeypatch):
    lines = []
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    monkeypatch.setattr(logging.getLogger("fedlight"), "info", lambda text, *values: lines.append(text % values))
    show(range(1, 101), total=100)
    assert lines == ["Round 1/100: loss 0.25; test accuracy 0.75", "Round 100/100: loss 0.25"]


def test_a_private_log_is_the_same_however_long_the_rounds_take(monkeypatch):
    lines = []
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    monkeypatch.setattr(console, "time", None)
    monkeypatch.setattr(logging.getLogger("fedlight"), "info", lambda text, *values: lines.append(text % values))
    with console.showing_progress(0, 100, private=True) as progress:
        for number in range(1, 101):
            progress.trained(number, {"epsilon": 1})
    assert lines == [f"Round {number}/100: epsilon 1" for number in (*range(1, 100, 10), 100)]


def test_a_result_has_its_baseline_and_says_first_if_it_does_not_beat_it():
    found = {"accuracy": 0.7, "accuracy_low": 0.65, "accuracy_high": 0.75, "accuracy_baseline": 0.5}
    assert console.result(found) == "On the test clients: accuracy 0.7 (95% interval 0.65 to 0.75; baseline 0.5)."
    assert console.result(found | {"accuracy_baseline": 0.68}).startswith("The model is not clearly better than")
    assert console.result(found | {"accuracy_baseline": 0.7}).startswith("The model is no better than")
