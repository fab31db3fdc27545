import asyncio
import json

import numpy as np
import pytest
import tensorflow_federated as tff

import program_logic as fl
from program_logic import job as job_lib
from program_logic import options
from program_logic.computations import server_update


def test_a_completed_job_builds_the_same_round_from_its_json(in_process, population_of, tmp_path):
    (tmp_path / "features.yaml").write_text("- name: f_1  # Größe\n  preprocessing_info: [{fn: natural_log}]\n")
    source = population_of("1 1:9\n0 2:1\n", "0 2:3\n1 1:1\n")
    settings = {"feature_config": tmp_path / "features.yaml", "model": "mlp", "update_dtype": "bfloat16"}
    job, weights = asyncio.run(fl.complete_job(options.build(fl.Job, settings).with_files(), source))
    copy = fl.Job.from_json(json.loads(json.dumps(job.to_json())))
    assert copy == job
    first, second = fl.build_processes(job, weights, use_xla=False).training, fl.build_processes(copy, use_xla=False)
    state, cohort = first.initialize(), source.arrange([0, 1])
    np.testing.assert_equal(second.training.next(state, cohort).state, first.next(state, cohort).state)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 99}, "format 99"), ({"settings": {"seed": -1}}, "`seed` must be"), ({"settings": {"x": 1}}, "'x'")],
)
def test_a_job_that_does_not_fit_is_refused(change, message):
    with pytest.raises(fl.UserError, match=message):
        fl.Job.from_json(fl.Job().to_json() | change)


def test_every_server_optimizer_can_be_named():
    assert set(job_lib.SERVER_OPTIMIZERS) == set(server_update.OPTIMIZERS)


def test_a_loader_of_other_features_than_the_models_is_refused(plain_loader):
    model = fl.Model(fl.ModelSpec("binary", 8, (0, 1)), fl.Features(hash_buckets=8))
    server = fl.ServerSettings(tff.learning.optimizers.build_sgdm(1.0))
    with pytest.raises(ValueError, match="different `features`"):
        fl.build_fed_avg(model, fl.ClientSettings(1.0), server, loader=plain_loader)
