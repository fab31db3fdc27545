import asyncio
import logging

import numpy as np
import pytest
import tensorflow as tf

from program_logic import ClientLoader, Declared, Features, UserError
from program_logic.computations.first_pass import histograms
from program_logic.privacy import bounds, run
from program_logic.privacy.accounting import Budget
from program_logic.privacy.first_pass import summary as first_pass
from program_logic.privacy.first_pass import targets
from program_logic.privacy.first_pass.queries import CLIENT
from program_logic.privacy.gaussian import GaussianQueries

CLIENTS = 120


@pytest.fixture
def find(in_process, population_of, private_loader):
    def run(texts, noise=0.5, **declared):
        queries = GaussianQueries(noise, np.random.default_rng(0))
        return asyncio.run(first_pass.summarise(population_of(*texts), private_loader, Declared(**declared), queries))

    return run


def clients_of(row):
    """Two rows each, from `row(number, rng)`."""
    rng = np.random.default_rng(0)
    return [f"{row(2 * client, rng)}\n{row(2 * client + 1, rng)}\n" for client in range(CLIENTS)]


@pytest.mark.parametrize(
    ("count", "argument"),
    [
        (bounds.count_bounded, [1]),
        *((targets.count_targets, [CLIENT, what]) for what in (targets.KINDS, targets.IN_CLASSES)),
        (targets.count_targets, [CLIENT, targets.OTHERS, 7]),
        (targets.count_targets, [CLIENT, targets.BITS, 52, 12, 0]),
        (targets.count_targets, [CLIENT, targets.DISTANCES, 0.5]),
    ],
)
def test_no_client_moves_a_histogram_by_more_than_1(in_process, population_of, private_loader, count, argument):
    wide = " ".join(f"{index}:{3.0 ** (index % 80)}" for index in range(900))
    others = ["1 1:1\n2 2:5\n"] * 3

    def sums(texts, name):
        found = asyncio.run(
            histograms.sum_histograms(population_of(*texts, name=name), private_loader, count, argument)
        )
        return [dict(zip(*histogram, strict=True)) for histogram in found.values()]

    before = sums([*others, ""], "others")
    many_labels = "".join(f"{label},{label + 1} qid:1 {wide}\n" for label in range(50))
    for number, text in enumerate([many_labels, "3e38 1:3e38 2:1e-45\n" * 99, "\n", "x y", "1\n", "1 1:1\n"]):
        after = sums([others[0], text, *others[1:]], str(number))
        moves = [
            np.linalg.norm([new.get(key, 0) - old.get(key, 0) for key in old | new])
            for old, new in zip(before, after, strict=True)
        ]
        assert max(moves) <= 1
        assert max(moves) == {"\n": 0, "x y": 0, "1 1:1\n": 1}.get(text, max(moves))
        assert max(moves) == 1 or text in ("\n", "x y") or count is targets.count_targets


@pytest.mark.parametrize(
    ("label", "task", "labels"),
    [
        (lambda n: 2 * (n % 2) - 1, "binary", (-1, 1)),
        (lambda n: n % 3 + 1, "multiclass", (1, 2, 3)),
        (lambda n: f"{n % 2},5", "multilabel", (0, 1, 5)),
        (lambda n: f"{n % 3} qid:{n // 2}", "ranking", ()),
        (lambda n: n / 7, "regression", ()),
        (lambda n: n % 3 + 0.5, "regression", ()),
        (lambda n: n % 2 + 0.5, "binary", (0.5, 1.5)),
        (lambda n: (-1 / 3, 1e6)[n % 2], "binary", (-1 / 3, 1e6)),
        (lambda n: (-999, 1)[n % 2], "binary", (-999, 1)),
    ],
)
def test_the_task_and_labels_are_found(find, label, task, labels):
    spec = find(clients_of(lambda n, _: f"{label(n)} 1:1")).spec
    assert (spec.task, spec.labels, spec.width, spec.scaled) == (task, labels, 1000, False)


@pytest.mark.parametrize(("mean", "deviation"), [(0, 1), (2000, 10), (-3e-4, 1e-4), (1.7e12, 990)])
def test_a_target_is_centred_and_scaled(find, mean, deviation):
    spec = find(clients_of(lambda _, rng: f"{rng.normal(mean, deviation)} 1:1"), task="regression").spec
    assert abs(spec.target_mean - mean) < deviation
    assert deviation / 2 < spec.target_scale < deviation * 2


def test_columns_of_any_size_are_brought_to_about_1(find):
    summary = find(clients_of(lambda n, _: f"{n % 2} 1:0.5 2:1000 3:{-(2**20)}"))
    assert summary.scale[1:4].tolist() == [1, 2**-10, 2**-20]
    assert summary.row_square == pytest.approx(2.2, rel=0.5)


def test_large_columns_that_are_too_rare_to_find_are_kept_small(find):
    summary = find(clients_of(lambda n, _: f"{n % 2} 1:1 2:1 3:1 {10 + n // 2}:4096"))
    assert summary.scale[[1, 10, 500]].tolist() == [1, 2**-10, 2**-10]


def test_one_client_shows_in_nothing_even_with_hardly_any_noise(find, caplog):
    texts = clients_of(lambda n, _: f"{n % 2} 1:8")
    with caplog.at_level(logging.WARNING, "fedlight"):
        summary = find([*texts, "77 qid:1 1:1e9 555:1e9\n" * 50, "unreadable"], noise=1e-3)
    assert (summary.spec.task, summary.spec.labels) == ("binary", (0, 1))
    assert set(summary.scale) == {1 / 8}
    assert not caplog.records


def test_what_cannot_be_found_is_asked_for(find):
    with pytest.raises(UserError, match="`labels="):
        find(clients_of(lambda n, _: f"{n % 2} 1:1"), noise=100)
    with pytest.raises(UserError, match="`task=regression`"):
        find(clients_of(lambda n, _: f"{n} 1:1"))


def test_the_fingerprint_follows_the_data_and_not_the_layout(in_process, population_of, private_loader):
    def of(first, sites=2):
        return asyncio.run(bounds.fingerprint(population_of(first, "1 1:1\n", "", sites=sites), private_loader))

    texts = "1 1:1\n0 2:1\n", "1 1:1\n0 3:1\n", "1 2:1\n0 1:1\n", "1 1:1\n0 2:2\n", "1 1:1\n1 2:1\n", "1,0 1:1\n2:1\n"
    texts += ("1 cost:2 1:1\n0 2:1\n",)
    assert len(set(map(of, texts))) == len(texts)
    assert of(texts[0], sites=1) == of("1.0 1:1 # the same\n0 2:1\n", sites=None)


def test_many_bad_files_or_undeclared_labels_get_a_noisy_warning(find, caplog):
    find([*clients_of(lambda n, _: f"{n % 2} 1:1"), *["unreadable"] * 60], labels=(-1, 1))
    assert "are empty or cannot be read" in caplog.text
    assert "of labels are not the model's" in caplog.text


def test_what_stops_a_plain_pass_stops_a_private_one(find):
    with pytest.raises(UserError, match="two spellings"):
        find(clients_of(lambda n, _: f"{n % 2 or -(n < CLIENTS)} 1:1"))
    with pytest.raises(UserError, match="`task=ranking`"):
        find(clients_of(lambda n, _: f"{n % 2} {'qid:1' * (n < 60)} 1:1"))


def test_too_few_clients_are_refused_before_anything_is_spent(in_process, population_of, private_loader, ledger_over):
    def survey(count, **allowed):
        source = population_of(*["0 1:1\n1 2:1\n"] * count, name=str(count))
        private = run.PrivateRun(source, Budget(1, 1e-5), ledger_over(records), 10, **allowed)
        return asyncio.run(private.survey(private_loader, Declared(task="binary", labels=(0, 1))))

    records = []
    with pytest.raises(UserError, match=r"at least 38 clients.*`allow_few_clients`"):
        survey(37)
    assert not records
    assert (survey(38).clients, survey(3, allow_few_clients=True).clients) == (38, 3)


def test_a_reading_setting_is_charged_for_whether_or_not_it_changes_a_row(in_process, population_of, ledger_over):
    source, records = population_of(*clients_of(lambda n, _: f"{n % 2} 1:1")), []
    for repeated, code, charges in ("sum", "", 1), ("sum", "", 1), ("last", "", 2), ("last", "edited", 3):
        private = run.PrivateRun(source, Budget(4, 1e-5), ledger_over(records), 10, code)
        loader = ClientLoader(Features(num_features=3, repeated_indices=repeated, ignore_high_indices=True))
        asyncio.run(private.survey(loader, Declared(labels=(0, 1))))
        assert private.spent()["events"][0]["count"] == charges


def count_widths(paths, data, argument):
    return {"cells": histograms.votes(tf.strings.as_string(data.headers[:, 2]))}


def test_discovering_keys_hides_rare_ones_and_costs_delta(in_process, population_of, private_loader, ledger_over):
    source, records, budget = population_of(*["1 1:1\n"] * 60, "1 1:1 2:1\n"), [], Budget(4, 1e-5)
    first, again = (run.PrivateRun(source, budget, ledger_over(records), 10) for _ in range(2))
    found = asyncio.run(first.discover(private_loader, count_widths))
    assert (found.keys.tolist(), found.sums[0]) == ([b"1"], pytest.approx(60, abs=10))
    again.ledger = ledger_over(records)
    np.testing.assert_equal(asyncio.run(again.discover(private_loader, count_widths)), found)
    ((mechanism, count),) = again.ledger.events().items()
    assert (count, again.spent()["epsilon"]) == (1, pytest.approx(Budget(4, 0.9e-5).spent({mechanism[:2]: 1})))
    rounds = budget.calibrate(0.5, 10, after={mechanism: 1})
    assert 3.97 < budget.spent({mechanism: 1, rounds: 10}) <= 4
