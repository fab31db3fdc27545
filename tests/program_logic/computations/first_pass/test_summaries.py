import asyncio
import logging

import numpy as np
import pytest

import program_logic as fl
from program_logic.computations.first_pass import summaries
from program_logic.data import source as source_lib


@pytest.fixture
def survey(in_process, plain_loader, population_of):
    return lambda *texts, skip=False, **declared: asyncio.run(
        fl.survey(population_of(*texts), plain_loader, fl.Declared(**declared), skip)
    )


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fedlight"), "propagate", True)
    caplog.set_level(logging.INFO, "fedlight")
    return lambda: caplog.text


@pytest.mark.parametrize("seed", range(3))
def test_statistics_equal_those_of_the_pooled_rows(
    seed, in_process, plain_loader, population_of, as_svmlight, monkeypatch
):
    monkeypatch.setattr(source_lib, "_GROUP_CLIENTS", 3)
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(200, 30)) * rng.lognormal(size=30)).round(2) * (rng.random((200, 30)) < rng.random(30) ** 3)
    y, owner = rng.integers(4, size=200), rng.integers(10, size=200)
    source = population_of(*(as_svmlight(x[owner == client], y[owner == client]) for client in range(11)))
    found = asyncio.run(fl.collect_statistics(source, plain_loader))
    used = np.flatnonzero(x.any(axis=0))
    assert (found.totals.clients, found.totals.rows, found.width) == (11, 200, used[-1] + 1)
    np.testing.assert_array_equal(found.labels, np.unique(y, return_counts=True))
    expected = np.array([np.arange(30), (x != 0).sum(0), (x**2).sum(0), np.abs(x).max(0)])[:, used]
    np.testing.assert_allclose(found.columns, expected, rtol=1e-6)


def test_clients_may_hold_one_class_one_row_or_none(survey):
    summary = survey("3 1:-8 2:0.5\n3 4:2\n", "", "7\n")
    assert summary.spec == fl.ModelSpec("binary", 5, (3, 7), scaled=True)
    assert summary.scale.tolist() == [1, 1 / 8, 1, 1, 1 / 2]
    assert summary.used.tolist() == [False, True, True, False, True]
    assert summary.row_square == pytest.approx((1 + 0.25 + 1) / 3)


@pytest.mark.parametrize(
    ("task", "texts"),
    [
        ("multiclass", ["1 1:1\n2 1:1\n", "3 1:1\n"]),
        ("multilabel", ["1 1:1\n 2:1\n", "2,3 1:1\n"]),
        ("regression", ["1.5 1:1\n2 1:1\n", "3 1:1\n"]),
        ("ranking", ["1 qid:1 1:1\n0 qid:1 1:2\n", ""]),
    ],
)
def test_says_which_task_it_chose(survey, said, task, texts):
    assert survey(*texts).spec.task == task
    assert f"Task: {task}" in said()


def test_many_whole_labels_need_a_task(survey):
    text = "".join(f"{age} 1:1\n" for age in range(30, 60))
    with pytest.raises(fl.UserError, match="`task=multiclass` or `task=regression`"):
        survey(text)
    spec = survey(text, task="regression").spec
    assert (spec.target_mean, spec.target_scale) == pytest.approx((44.5, np.std(range(30))))
    assert len(survey(text, task="multiclass").spec.labels) == 30


@pytest.mark.parametrize(
    ("texts", "declared", "message"),
    [
        (["", "# nothing\n"], {}, "no rows"),
        (["1\n0\n"], {}, "has a feature"),
        (["1 1:1\n"], {}, "Every training row has the label 1"),
        (["1 1:1\n2 1:1\n3 1:1\n"], {"task": "binary"}, "needs 2 labels, not 3"),
        (["1 1:1\n2 1:1\n"], {"labels": (0, 1)}, r"labels \(2\) that are not among"),
        (["1 1:1\n0 1:1\n 2:1\n"], {}, r"c000\.svm:3: the row has no label"),
        (["1,7,3\n0,2,4\n"], {}, r"c000\.svm:1: .*CSV"),
        (["1 qid:1 1:1\n", "1 qid:1 1:1\n0 1:1\n"], {}, r"c001\.svm:2: .*qid"),
        (["1 1:1\n2 1:1\n", "3 60000000:1\n"], {}, r"c001\.svm has the highest index.*`hash_buckets`"),
    ],
)
def test_refusals_name_their_cause(survey, texts, declared, message):
    with pytest.raises(fl.UserError, match=message):
        survey(*texts, **declared)


def test_all_bad_files_are_listed_up_to_a_limit(survey):
    with pytest.raises(fl.DataError) as caught:
        survey("1 1:1\n0 2:1\n", *["1 1:1\n1 1:secret\n"] * 23)
    assert str(caught.value).count(".svm:2: ") == 20
    assert "3 more files" in str(caught.value)
    assert "secret" not in str(caught.value)


def test_skipped_clients_are_named_once_and_shape_nothing(survey, said):
    summary = survey("1 1:1\n0 2:1\n", "5 9:x\n", "1 7:50\n 3:1\n", skip=True)
    assert (summary.spec, summary.clients) == (fl.ModelSpec("binary", 3, (0, 1)), 1)
    assert [said().count(f"c00{number}.svm") for number in range(3)] == [0, 1, 1]


def test_an_unseen_test_label_gets_a_warning(in_process, plain_loader, population_of, said):
    source = population_of("1 1:1\n4 9:1\n")
    asyncio.run(summaries.check_test_clients(source, plain_loader, fl.ModelSpec("binary", 2, (0, 1))))
    assert "training does not have (4)" in said()
