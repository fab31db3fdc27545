"""`program.train` with `runtime="remote"`, on sites with the default policy."""

import csv

import numpy as np
import pytest

import program
from program_logic import read_model
from program_logic.errors import SiteError

ROWS = {"north": 900, "south": 400, "west": 60}


@pytest.fixture
def sites(tmp_path, serve, as_svmlight):
    random = np.random.default_rng(0)
    for site, rows in ROWS.items():
        for part in ("train", "test"):
            x = random.normal(size=(rows, 5)).round(3)
            for folder in (tmp_path / site / part, tmp_path / part):
                folder.mkdir(parents=True, exist_ok=True)
                (folder / f"{site}.svm").write_text(as_svmlight(x, (x[:, 1] + x[:, 2] * x[:, 3] > 0).astype(int)))
    return {site: serve(tmp_path / site, min_rows=None) for site in ROWS}


@pytest.fixture
def train(tmp_path, sites):
    workers = ",".join(f"{name}={site.address}" for name, site in sites.items())
    remote = {"runtime": "remote", "workers": workers, "train_data": "train", "test_data": "test"}
    return lambda name, **flags: program.train(**remote, output_dir=tmp_path / name, **flags)


def weights_in(folder):
    return np.concatenate([np.ravel(part) for part in read_model(folder)[1].trainable])


def test_the_default_model_scores_as_it_does_in_one_process(tmp_path, sites, train):
    sites["south"].allow(min_rows=30)
    summary = train("remote", total_rounds=60)
    local = {part + "_data": tmp_path / part for part in ("train", "test")}
    expected = program.train(**local, output_dir=tmp_path / "embedded", total_rounds=60)["test"]
    assert summary["test"]["accuracy"] == pytest.approx(expected["accuracy"], abs=0.005)
    assert expected["accuracy"] > 0.9 and summary["test"]["rows"] == sum(ROWS.values())

    def sums(site, step):
        return [(line["decision"], line["rows"]) for line in sites[site].log() if line["step"] == step]

    assert all(decision == "allowed" and 30 <= rows < 400 for decision, rows in sums("south", "round"))
    assert {decision for decision, _ in sums("west", "round")} == {"allowed"}
    assert {decision for decision, _ in sums("west", "validation")} == {"refused"}  # A tenth of 60 rows.


def test_a_run_that_loses_its_sites_leaves_a_model_and_is_resumed_as_it_went(tmp_path, sites, train, monkeypatch):
    (tmp_path / "rule.py").write_text(
        "import builtins\ndef rule(output): return builtins.after_round(output.state.rounds)\n"
    )
    flags = {
        "model": "linear",
        "total_rounds": 6,
        "min_sites": 2,
        "max_worker_retries": 0,
        "checkpoint_every_k_rounds": 0,
    }
    flags |= {"should_discard_round": f"{tmp_path}/rule.py:rule"}

    def stop_after(rounds):
        monkeypatch.setattr("builtins.after_round", lambda n: n in rounds and sites[rounds[n]].stop(), raising=False)

    stop_after({2: "west", 4: "south"})
    with pytest.raises(SiteError, match="Gave up"):
        train("run", **flags)
    assert weights_in(tmp_path / "run/models/unfinished").any()
    assert not (tmp_path / "run/summary.json").exists() and not (tmp_path / "run/model").exists()

    def rows():
        with open(tmp_path / "run/metrics/train.csv") as file:
            return [(row["loss"], row["sites/west"]) for row in csv.DictReader(file)]

    before = rows()
    assert [took_part for _, took_part in before] == ["1", "1", "0", "0"]
    (tmp_path / "run/checkpoints/program_state_4").unlink()  # As if the coordinator had been killed.
    stop_after({5: "west"})
    for name in ("south", "west"):
        sites[name].start()
    train("run", **flags)
    assert rows()[:4] == before and [took_part for _, took_part in rows()[4:]] == ["1", "0"]
    assert train("run", **flags | {"total_rounds": 7})["test"]["sites/west"] == 0  # It is gone for good.


def test_a_run_ends_with_a_model_where_every_site_is_too_small_to_validate(sites, train):
    for name, site in sites.items():
        site.allow(min_rows=ROWS[name] // 6)
    summary = train("run", model="linear", validation_fraction=0.1, total_rounds=10, secure_aggregation="off")
    assert summary["model"]["validation_rows"] == 0 and summary["test"]["accuracy"] > 0.7
    for site in sites.values():
        assert {line["decision"] for line in site.log() if line["step"] == "validation"} == {"refused"}


def test_a_private_run_goes_through_secure_aggregation(sites, train):
    flags = {"dp_epsilon": 50, "dp_delta": 1e-3, "allow_few_clients": True, "labels": "0,1", "num_features": 4}
    summary = train("private", total_rounds=2, **flags)
    assert 0 < summary["privacy"]["epsilon"] <= 50 and summary["test"]["rows"] == sum(ROWS.values())
    assert summary["secure_aggregation"] is True
    assert {line["sites"] for line in sites["west"].log() if line["rows"] is not None} == {3}


def test_an_unfinished_model_is_released_though_its_threshold_needs_the_lost_site(tmp_path, sites, train, monkeypatch):
    (tmp_path / "rule.py").write_text("import builtins\ndef rule(output): builtins.after_round(output.state.rounds)\n")
    monkeypatch.setattr("builtins.after_round", lambda done: done == 2 and sites["west"].stop(), raising=False)
    flags = {"model": "linear", "decision_threshold": "f1", "max_worker_retries": 0}
    with pytest.raises(SiteError, match="west"):
        train("run", **flags, should_discard_round=f"{tmp_path}/rule.py:rule")
    assert weights_in(tmp_path / "run/models/unfinished").any()
