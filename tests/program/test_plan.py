"""Plans, loaded by the code in docs/plan.md in a process that has only TFF."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from program import plan
from program.runtimes.embedded import EmbeddedContext
from program_logic import job
from program_logic.data.source import SvmlightDataSource
from program_logic.errors import UserError

LOADER = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/plan.md").read_text(), re.DOTALL)[1]
RUNNER = """
import functools, json, sys
import numpy as np

tff.backends.test.set_sync_test_cpp_execution_context()
load = functools.cache(load)
jobs, results = json.loads(pathlib.Path("jobs.json").read_text()), {}
for name, (folder, form, cohorts) in jobs.items():
    state, run_round = load(pathlib.Path(folder), form)
    try:
        for cohort in cohorts:
            state, metrics = run_round(state, [np.array([path.encode()], object) for path in cohort])
    except Exception as error:
        results[name] = str(error)
        continue
    weights = np.concatenate([np.ravel(part) for part in state["weights"]["trainable"]])
    results[name] = {"weights": weights.tolist()}
    for part in (metrics["client_work"]["train"], metrics["aggregator"], metrics["finalizer"]):
        results[name] |= {key: float(value) for key, value in dict(part).items()}
assert "program_logic" not in sys.modules
pathlib.Path("results.json").write_text(json.dumps(results))
"""
FORMS = ("distribute_aggregate_form", "map_reduce_form")
COHORTS = ([0, 1, 2, 3], [2, 4, 8])


@pytest.fixture(scope="module")
def folder(tmp_path_factory, deal_clients):
    """A plain and a secure plan with the settings of `build_process`."""
    root = deal_clients(tmp_path_factory.mktemp("plans"))
    model = job.Model(feature_scaling="none")
    tuning = job.Tuning(
        client_learning_rate=0.3,
        client_batch_size=8,
        l2=0.0,
        server_optimizer="sgdm",
        server_learning_rate=1.0,
        server_schedule="constant",
    )
    for name, secure in (("plain", False), ("secure", True)):
        plan.write_plan(plan.Plan(str(root / "all"), str(root / name), secure, model=model, tuning=tuning))
    return root


@pytest.fixture(scope="module")
def results(folder, bubblewrap):
    paths = [client.path for client in SvmlightDataSource(folder / "all").clients]
    cohorts = [[paths[position] for position in cohort] for cohort in COHORTS]
    jobs = {f"{name} {form}": (name, form, cohorts) for name in ("plain", "secure") for form in FORMS}
    for name, text in (("huge", "1 1:1e6\n"), ("overflowing", "1 1:3e38\n0 1:3e38\n1 1:3e38\n" * 9), ("bad", "1 x\n")):
        (folder / name).write_text(text)
        jobs[name] = ("secure", "map_reduce_form", [[paths[0], name]])
    (folder / "jobs.json").write_text(json.dumps(jobs))
    # TFF's test backend starts a worker that listens on every interface and outlives its parent.
    private = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--unshare-pid", "--die-with-parent"]
    with open(folder / "log", "w") as log:
        done = subprocess.run([*private, sys.executable, "-c", LOADER + RUNNER], cwd=folder, stdout=log, stderr=log)
    assert done.returncode == 0, (folder / "log").read_text()
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["plain", "secure"])
def test_a_loaded_plan_trains_as_the_program_does(folder, results, build_process, train, name, form):
    source = SvmlightDataSource(folder / "all")
    weights, metrics = train(EmbeddedContext(), build_process(), map(source.arrange, COHORTS))
    result, expected = results[f"{name} {form}"], metrics["client_work"]["train"]
    np.testing.assert_allclose(result["weights"], weights, atol=1e-5)
    assert (result["rows"], result["clients"]) == (expected["rows"], 3)
    assert result["loss"] == pytest.approx(expected["loss"], abs=1e-3)


def test_what_the_secure_sum_cannot_carry_is_reported(results):
    assert results["secure map_reduce_form"]["clipped_sites"] == 0
    assert (results["huge"]["clipped_sites"], results["huge"]["update_non_finite"]) == (1, 0)
    assert results["overflowing"]["update_non_finite"] == 1
    assert "bad:1: " in results["bad"]


def test_a_secure_plan_has_no_plain_sum(folder):
    def aggregations(name):
        content = (folder / name / "distribute_aggregate_form/client_to_server_aggregation.pb").read_bytes()
        return set(re.findall(rb"federated_(secure_sum|sum|aggregate|mean)", content))

    assert (aggregations("plain"), aggregations("secure")) == ({b"sum"}, {b"secure_sum"})


def test_a_folder_with_files_is_not_overwritten(folder):
    with pytest.raises(UserError, match="not an empty folder"):
        plan.write_plan(plan.Plan(str(folder / "all"), str(folder / "all")))
