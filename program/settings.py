"""Every setting of a training run: the job's, and those that leave its result as it is. No TensorFlow."""

import attrs

from program_logic import errors, options
from program_logic.job import Job


@attrs.frozen
class Data:
    train_data: str | None = options.path(
        "The training clients: a folder, a glob, one file or a manifest CSV. Without it, the demo's digits."
    )
    test_data: str | None = options.path("The test clients, named in the same way.")


@attrs.frozen
class Retries:
    max_round_retries: int = options.integer(3, "How often a discarded round is tried again with a new cohort.", 0)
    should_discard_round: str | None = options.text(None, "FILE.py:FN; a true FN(output) discards the round.")


@attrs.frozen
class Outputs:
    output_dir: str | None = options.path("By default fedlight-run, or fedlight-demo for the demo.")
    checkpoint_every_k_rounds: int = options.integer(50, "A checkpoint is also written at the end.", 0)
    keep_checkpoints: int = options.integer(3, "How many checkpoints to keep; 0 keeps all.", 0)
    keep_every_k: int = options.integer(1, "Besides the newest, keep only checkpoints of rounds divisible by this.")
    evaluate_every_n_rounds: int = options.integer(20, "0 evaluates only at the end.", 0)
    release_every_n_rounds: int = options.integer(0, "Also release the model this often, to models/.", 0)
    compare_alone: bool = options.switch(False, "Also train each site on its own rows, and report what joining gained.")


@attrs.frozen
class Runtime:
    runtime: str = options.choice(
        ["embedded", "tff", "remote"], "In this process, on a local TFF worker, or on --workers."
    )
    workers: str | None = options.text(None, "SITE=HOST:PORT,... of running workers. A SITE alone dials in.")
    listen: str | None = options.text(None, "The HOST:PORT that sites dial.")
    min_sites: int | None = options.integer(None, "Go on without the sites that are down, if this many are up.")
    secure_aggregation: str = options.choice(
        ["auto", "on", "off"], "Whether sites mask their sums. auto is from 3 sites."
    )
    tls_dir: str | None = options.path("The coordinator's folder of certificates, for --workers.")
    worker_deadline: float = options.number(300.0, "The seconds that one call to a worker may take.")
    max_worker_retries: int = options.integer(6, "How often a call is repeated after a worker went down.", 0)
    on_missing_folder: str = options.choice(["stop", "skip"], "What to do about a site without the data's folder.")
    on_changed_file: str = options.choice(["stop", "reread"], "What to do about a file that changes during a run.")
    cache_mb: int = options.integer(4096, "The memory for parsed clients, in MiB; on a worker, for each.", 0)

    def __attrs_post_init__(self) -> None:
        if self.secure_aggregation == "on" and self.runtime != "remote":
            raise errors.UserError("`secure_aggregation=on` needs `runtime=remote`.")
        for name in ("workers", "listen", "min_sites"):
            if getattr(self, name) and self.runtime != "remote":
                raise errors.UserError(f"`{name}` needs `runtime=remote`.")


@attrs.frozen
class Settings:
    """Each field of these groups is the flag of the same name."""

    data: Data = attrs.field(factory=Data)
    job: Job = attrs.field(factory=Job)
    retries: Retries = attrs.field(factory=Retries)
    outputs: Outputs = attrs.field(factory=Outputs)
    runtime: Runtime = attrs.field(factory=Runtime)

    def __attrs_post_init__(self) -> None:
        if self.data.train_data is None and (self.data.test_data or self.runtime.workers):
            raise errors.UserError("`train_data` is missing.")
        if "" in (self.data.train_data, self.data.test_data, self.outputs.output_dir):
            raise errors.UserError("`train_data`, `test_data` and `output_dir` cannot be empty. Is a variable unset?")
        if self.outputs.compare_alone and self.job.private and not (self.runtime.workers and self.data.test_data):
            raise errors.UserError(
                "`compare_alone` is exact, so a private run allows it only across hosts and with `test_data`, where "
                "each site keeps its result."
            )

    @property
    def job_with_held_out_rows(self) -> Job:
        """`job`, with validation rows for a named model if `compare_alone` would otherwise have none to score."""
        model = self.job.model
        lacks_rows = self.data.train_data and not self.data.test_data and model.validation_fraction is None
        if self.outputs.compare_alone and lacks_rows and model.model != "auto":
            return attrs.evolve(self.job, model=attrs.evolve(model, validation_fraction=0.1))
        return self.job

    @property
    def output_dir(self) -> str:
        return self.outputs.output_dir or ("fedlight-run" if self.data.train_data else "fedlight-demo")
