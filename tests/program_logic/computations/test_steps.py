import json
import os

import attrs
import pytest

from program_logic import options, processes
from program_logic.computations import clients, steps
from program_logic.computations.first_pass import histograms, statistics
from program_logic.job import Job, Model, Reading


def test_a_step_is_built_again_from_json():
    job = Job(Reading(num_features=7))
    ours = histograms.build_histograms(processes.build_processes(job).loader, statistics.count_statistics)
    step = steps.describe(ours)
    assert (step.job, step.name, steps.KINDS[step.name]) == (job, "histograms", "statistics")
    sent, arguments = json.loads(json.dumps([step.job.to_json(), step.arguments]))
    theirs = steps.build(processes.build_processes(Job.from_json(sent)), step.name, arguments)
    assert theirs.type_signature == ours.type_signature


def test_a_loader_or_function_of_the_users_own_makes_no_step():
    def count_statistics(paths, data, argument):
        return {"rows": histograms.histogram(data.headers[:, 0], data.headers[:, 0])}

    built = processes.build_processes(Job(Reading(num_features=7)))
    assert steps.describe(histograms.build_histograms(built.loader, count_statistics)) is None
    own = clients.ClientLoader(built.loader.features)
    assert steps.describe(histograms.build_histograms(own, statistics.count_statistics)) is None
    with pytest.raises(KeyError):
        steps.build(built, "histograms", [{"function": "os.system"}])


def test_a_relocated_job_names_no_path_of_the_senders():
    paths = [name for name, field in options.fields(Job).items() if field.converter("~") == os.path.expanduser("~")]
    assert {"feature_config", "preprocessing_fns", "warm_start"} <= set(paths)
    job = options.build(Job, dict.fromkeys(paths, "/secret/file"))
    job = attrs.evolve(job, model=Model(model="/secret/head.py:head", warm_start="/secret/model"))
    job = attrs.evolve(job, files={name: name.encode() for name in job.paths})
    moved = steps.relocated(job, "here")
    assert "secret" not in json.dumps(moved.to_json())
    assert (moved.model.model, moved.files) == ("here/model:head", job.files)
    assert sorted(steps.code_of(job)) == [b"model", b"preprocessing_fns"]
