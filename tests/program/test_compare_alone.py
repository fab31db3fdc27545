"""`compare_alone`, in a simulation and across hosts."""

import csv
import logging

import numpy as np
import pytest

import program
from program_logic import UserError

SITES = {"north": 300, "=<i>south": 40}
QUICK = {"model": "linear", "total_rounds": 30, "compare_alone": True}


@pytest.fixture(scope="module")
def root(tmp_path_factory, as_svmlight):
    """The same files as ROOT/PART/SITE and as ROOT/NUMBER/PART/rows. The small site has too few rows to learn from."""
    root, rng = tmp_path_factory.mktemp("alone"), np.random.default_rng(0)
    truth = rng.normal(size=30)
    for number, (site, rows) in enumerate(SITES.items()):
        for part, count in (("train", rows), ("test", 200)):
            x = rng.normal(size=(count, 30)).round(2)
            for path in (root / part / site, root / str(number) / part / "rows"):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(as_svmlight(x, (x @ truth > 0).astype(int)))
    return root


def lines(folder):
    with (folder / "metrics/sites.csv").open() as file:
        return {row.pop("site"): row for row in csv.DictReader(file)}


@pytest.fixture(scope="module")
def simulated(root):
    data = {"train_data": root / "train", "test_data": root / "test", "output_dir": root / "out"}
    program.train(**data, **QUICK | {"compare_alone": False})
    return program.train(**data, **QUICK), lines(root / "out")  # A finished run can be asked too.


def test_each_client_is_compared_with_a_run_of_its_own(root, simulated):
    summary, found = simulated
    assert list(found) == ["'=<i>south", "north"]
    south = found["'=<i>south"]
    own = program.train(
        train_data=root / "1/train", test_data=root / "1/test", output_dir=root / "own", model="linear", total_rounds=30
    )
    assert float(south["alone"]) == own["test"]["accuracy"]
    assert (south["rows"], south["held_out"], south["held_out_rows"]) == ("40", "test", "200")
    assert float(south["gain"]) == float(south["federated"]) - float(south["alone"]) > 0.1
    assert np.mean([float(line["federated"]) for line in found.values()]) == pytest.approx(summary["test"]["accuracy"])
    page = (root / "out/report.html").read_text()
    assert "Together or alone" in page and "=&lt;i&gt;south" in page and "<i>" not in page


def test_without_test_data_validation_rows_are_held_out(root, tmp_path):
    summary = program.train(train_data=root / "0/train", output_dir=tmp_path, **QUICK)
    line = lines(tmp_path)["rows"]  # With one client, alone is together.
    assert (line["held_out"], int(line["held_out_rows"])) == ("validation", summary["validation"]["rows"])
    assert float(line["alone"]) == float(line["federated"]) == summary["validation"]["accuracy"]


def test_a_host_tells_its_operator_and_the_coordinator_only_if_its_policy_allows(root, simulated, serve, tmp_path):
    hosts, said = {"north": serve(root / "0"), "south": serve(root / "1")}, []
    workers = ",".join(f"{name}={host.address}" for name, host in hosts.items())

    def listen(record):
        said.append(record.getMessage())
        if said[-1].startswith("Training each site alone"):
            hosts["north"].allow(site_metrics=False)
        return True

    log = logging.getLogger("fedlight")
    level = log.level
    log.setLevel(logging.INFO)
    log.addFilter(listen)
    try:
        program.train(
            train_data="train", test_data="test", output_dir=tmp_path, runtime="remote", workers=workers, **QUICK
        )
    finally:
        log.setLevel(level)
        log.removeFilter(listen)
    found, expected = lines(tmp_path), simulated[1]["'=<i>south"]
    assert set(found["north"].values()) == {"accuracy", ""}
    for name in ("rows", "alone", "federated"):
        assert float(found["south"][name]) == pytest.approx(float(expected[name]), abs=0.02)
    assert sum(line.startswith("This site: accuracy") for line in said) == 2
    for host in hosts.values():
        assert (host.log()[-1]["step"], host.log()[-1]["bytes"] < 200) == ("alone", True)


def test_a_private_simulation_refuses(root, tmp_path):
    with pytest.raises(UserError, match="`compare_alone`"):
        program.train(train_data=root / "train", output_dir=tmp_path, dp_epsilon=1, dp_delta=1e-6, **QUICK)


def test_labels_that_are_codes_in_a_table(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n" + "".join(f"{n % 7},{1 + (n % 7 > 3)}\n" for n in range(100)))
    table = {"train_data": tmp_path / "a.csv", "label_column": "y", "categorical_columns": "y"}
    program.train(**table, output_dir=tmp_path / "out", **QUICK)
    assert lines(tmp_path / "out")["a.csv"]["gain"] == "0.0"
