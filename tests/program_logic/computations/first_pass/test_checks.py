import asyncio

import numpy as np
import pytest
from sklearn import datasets

import program_logic as fl
from program_logic.computations.first_pass import summaries


@pytest.fixture
def survey(in_process, plain_loader, population_of):
    names = map(str, range(100))

    def run(*texts, skip=False, ignore=False, **declared):
        source = population_of(*texts, name=next(names))
        return asyncio.run(fl.survey(source, plain_loader, fl.Declared(**declared), skip, ignore))

    return run


@pytest.fixture
def check_test(in_process, plain_loader, population_of):
    names = map("test{}".format, range(100))
    return lambda spec, *texts, ignore=False: asyncio.run(
        summaries.check_test_clients(population_of(*texts, name=next(names)), plain_loader, spec, False, ignore)
    )


def rows(count, labels=(0, 1), classes=None, first=1, seed=0):
    """Six dense columns. Class `c` is high in the `c`th, and has the label that stands in its place in `labels`."""
    rng, classes = np.random.default_rng([seed, count, first]), classes or range(len(labels))
    lines = []
    for row in range(count):
        x = rng.normal(size=6) + 2 * (np.arange(6) == classes[row % len(labels)])
        lines.append(f"{labels[row % len(labels)]} " + " ".join(f"{i}:{v:.3f}" for i, v in enumerate(x, first)) + "\n")
    return "".join(lines)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        *[((-1, 1), (0, 1)), ((0, 1), (1, 2)), ((-1, 1), (2, 4)), ((0, 1, 2), (1, 2, 3))],
        *[((0, 1), (0, 2)), ((0, 1), (2, 1))],
    ],
)
def test_two_spellings_of_the_classes_stop_the_run(survey, one, other):
    texts = rows(200, one), rows(100, one), rows(200, other, seed=1), rows(1, one[1:], [1])
    with pytest.raises(fl.UserError, match=r"c002\.svm.*two spellings.*`task=multiclass`"):
        survey(*texts)
    assert survey(*texts, task="multiclass").spec.labels == tuple(sorted({*one, *other}))


def test_three_spellings_stop_the_run_too(survey):
    with pytest.raises(fl.UserError, match="two spellings"):
        survey(rows(200, (0, 1)), rows(200, (-1, 1), seed=1), rows(200, (1, 2), seed=2))


@pytest.mark.parametrize("names", [(0, 1, 2), (1, 0, 2), (2, 0, 1)])
def test_two_classes_that_resemble_each_other_are_no_two_spellings(survey, as_svmlight, names):
    """Each client has the one iris that is unlike the others, and one of those two."""
    x, y = datasets.load_iris(return_X_y=True)
    texts = [as_svmlight(x[y != left_out], np.take(names, y[y != left_out])) for left_out in (1, 2)]
    assert survey(*texts).spec.task == "multiclass"


@pytest.mark.parametrize(
    "pairs",
    [
        *[[(0, 1), (1, 2)], [(0, 1), (2, 3)], [(-1, 1), (0, 1), (-1, 0)], [(-1,), (0,), (1,)]],
        *[[(0, 1), (0, 2)], [(0, 1), (1, 2), (2, 3)], [(0, 1), (2, 3), (3, 4)]],
    ],
)
@pytest.mark.parametrize("count", [4, 200])
def test_clients_with_classes_of_their_own_raise_no_alarm(survey, pairs, count):
    texts = [rows(count, pair, [label + 1 for label in pair], seed=seed) for seed, pair in enumerate(pairs)]
    assert survey(*texts).spec.task == "multiclass"


@pytest.mark.parametrize(("stray", "task"), [("0.5", "regression"), ("11", "multiclass")])
def test_a_stray_label_does_not_decide_the_task(survey, stray, task):
    texts = rows(1000), f"{rows(1000)}{stray} 1:1\n"
    with pytest.raises(fl.UserError, match=rf"Only 1 of 2,001 rows have the label {stray} .*c001.*`task={task}`"):
        survey(*texts)
    assert survey(*texts, task=task).spec.task == task


@pytest.mark.parametrize(("count", "strays"), [(60, [0.5]), (1000, [0.5] * 3), (1000, np.arange(20) + 2.25)])
def test_one_clients_amounts_do_not_make_two_classes_a_regression(survey, count, strays):
    with pytest.raises(fl.UserError, match=rf"Only {len(strays)} of .*c001.*`task=regression`"):
        survey(rows(count), "".join(f"{label} 1:1\n" for label in strays))


@pytest.mark.parametrize("count", [100, 1000])
def test_a_stray_comma_does_not_make_it_multilabel(survey, count):
    texts = rows(count), f"{rows(count)}0,5 1:1\n"
    with pytest.raises(fl.DataError, match=rf"c001\.svm:{count + 1}: .*`task=multilabel`"):
        survey(*texts)
    assert survey(*texts, skip=True).spec.task == "binary"


def test_rare_classes_and_mostly_zero_amounts_are_no_strays(survey):
    assert survey(rows(600), rows(5, (2,))).spec.task == "multiclass"
    assert survey(rows(900, (0,)), rows(6, (0.5, 12.25, 7.1))).spec.task == "regression"


def test_one_label_is_not_called_two(survey, caplog):
    with caplog.at_level("INFO", "fedlight"), pytest.raises(fl.UserError, match="Every training row has the label 1"):
        survey(rows(5, (1,)))
    assert "2 labels" not in caplog.text


@pytest.mark.parametrize("count", [2, 200])
def test_one_client_with_a_qid_evicts_nobody(survey, count):
    texts = *[rows(2)] * 10, rows(count).replace(" 1:", " qid:1 1:")
    with pytest.raises(fl.UserError, match=r"qid.*`task=ranking`"):
        survey(*texts, skip=True)
    assert survey(*texts, skip=True, task="binary").clients == 11
    assert survey(*[texts[-1]] * 3, texts[0], "", "", "", skip=True).spec.task == "ranking"


def test_a_large_target_keeps_its_spread_and_rows_count_by_weight(survey, tmp_path):
    targets = 1.7e12 + 990 * np.random.default_rng(0).normal(size=300)
    spec = survey(*("".join(f"{y} 1:1\n" for y in part) for part in targets.reshape(3, -1))).spec
    assert (spec.target_mean - 1.7e12, spec.target_scale) == pytest.approx(
        (targets.mean() - 1.7e12, targets.std()), abs=0.01
    )
    summary = survey("0 cost:3 1:1\n4 1:1\n1e6 cost:0 1:1\n", task="regression")
    assert (summary.spec.target_mean, summary.spec.target_scale**2, summary.weight) == pytest.approx((1, 3, 4))
    with pytest.raises(fl.UserError, match="weight above 0"):
        survey("0 cost:0 1:1\n1 cost:0 1:1\n")


@pytest.mark.parametrize(
    ("firsts", "count", "message"),
    [
        ([1, 1, 0], 50, r"c002\.svm: .*down"),
        ([0, 1, 0], 50, r"c001\.svm: .*up"),
        ([2, 1, 1], 50, r"c000\.svm: .*up"),
        ([0, 1] * 6, 2, r"c000\.svm: .*down.*\n.*c002"),
    ],
)
def test_clients_that_count_from_another_index_stop_the_run(survey, firsts, count, message):
    texts = [rows(count, first=first) for first in firsts]
    with pytest.raises(fl.DataError, match=message + r"(?s:.*)`on_mismatch=ignore`"):
        survey(*texts)
    assert survey(*texts, ignore=True).clients == len(firsts)


@pytest.mark.parametrize("width", [1, 3, 10])
def test_clients_with_columns_of_their_own_raise_no_alarm(survey, width):
    own = (" ".join(f"{client * width + i}:1" for i in range(width)) for client in range(4))
    assert survey(*(f"0 {columns}\n1 {columns}\n" * 20 for columns in own), "1\n", "").clients == 6


def test_files_that_do_not_fit_the_model_are_not_scored_or_trained_on(survey, check_test):
    spec = survey(rows(50)).spec
    bad = {
        r"c001\.svm: .*shifted": [rows(500), rows(20, first=0)],
        r"c001\.svm: it has none": [rows(500), rows(20, first=101)],
        "files together: it has none": [rows(2, first=101)] * 9,
    }
    for message, texts in bad.items():
        with pytest.raises(fl.DataError, match=message):
            check_test(spec, *texts)
        with pytest.raises(fl.DataError, match=message):
            survey(*texts, outline=spec.outline)
        check_test(spec, *texts, ignore=True)
    with pytest.raises(fl.DataError, match=r"c001\.svm: it has none"):
        survey(rows(50), "0\n1\n" * 20)


def test_test_labels_in_another_spelling_are_not_scored(check_test, caplog):
    spec = fl.ModelSpec("binary", 7, (0, 1))
    for texts in [rows(40, (-1, 1))], [rows(40, (1, 2)), rows(40)]:
        with pytest.raises(fl.DataError, match=r"c000\.svm: .*another spelling of 0, 1"):
            check_test(spec, *texts)
        check_test(spec, *texts, ignore=True)
    check_test(spec, rows(60, (0, 1, 7)))
    assert "does not have (7) 20 times" in caplog.text


def test_test_clients_with_a_class_of_their_own_are_scored(check_test, caplog):
    check_test(fl.ModelSpec("multiclass", 7, range(9)), rows(40, (0, 1)), rows(40, (8, 9)))
    assert "does not have (9) 20 times" in caplog.text
