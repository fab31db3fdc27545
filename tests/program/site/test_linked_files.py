"""Only a site can see that two of its names are one file, and a private run has to know."""

import pathlib

import pytest
import tensorflow_federated as tff

from program import ledger
from program.runtimes import remote
from program_logic import Job, SvmlightDataSource, UserError, options


@pytest.mark.parametrize(("link", "file_names"), [(pathlib.Path.symlink_to, True), (pathlib.Path.hardlink_to, False)])
def test_a_test_file_that_links_to_a_training_file_stops_a_private_run(serve, tmp_path, link, file_names):
    for part in "train", "test", "apart":
        (tmp_path / "data" / part).mkdir(parents=True)
        (tmp_path / "data" / part / "a.svm").write_text("1 1:1\n")
    link(tmp_path / "data/test/b.svm", tmp_path / "data/train/a.svm")
    site = serve(tmp_path / "data", file_names=file_names)
    job = options.build(Job, {"dp_epsilon": 1, "dp_delta": 1e-5})
    with remote.remote_workers({"north": site.address}) as context, tff.framework.get_context_stack().install(context):
        train = SvmlightDataSource(context.list_clients("train"), sites=context.sites)
        with pytest.raises(UserError, match=r"test/(b\.svm|client-0000002) is a training file too"):
            ledger.open_private_run(job, train, context.list_clients("test"), tmp_path / "privacy", False)
        assert not (tmp_path / "privacy").exists()
        assert ledger.open_private_run(job, train, context.list_clients("apart"), tmp_path / "privacy", False)
