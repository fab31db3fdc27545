"""Every setting of a training run. Each field is the flag of the same name. No TensorFlow."""

import math

import attrs

from program import flags
from program_logic import errors


@attrs.frozen
class Data:
    train_data: str | None = flags.path(
        "The training clients: a folder, a glob, one file or a manifest CSV. Without it, the demo's digits."
    )
    test_data: str | None = flags.path("The test clients, named in the same way.")


@attrs.frozen
class Reading:
    """How files become rows."""

    num_features: int | None = flags.integer(None, "The highest index allowed. By default, the highest found.", 0, None)
    hash_buckets: int | None = flags.integer(None, "Fold any 64-bit index into this many columns.", most=None)
    on_bad_client: str = flags.choice(["stop", "skip"], "What to do about a file that cannot be read.")
    repeated_indices: str = flags.choice(["error", "sum", "last"], "What an index means twice in a row.")
    feature_config: str | None = flags.path("A YAML file that declares features and their preprocessing.")
    preprocessing_fns: str | None = flags.path("A Python file with the feature config's custom functions.")
    required_fields_only: bool = flags.switch(False, "Parse only the trainable and the required fields.")

    @property
    def skip_bad_clients(self) -> bool:
        return self.on_bad_client == "skip"


@attrs.frozen
class Model:
    task: str = flags.choice(["auto", "binary", "multiclass", "multilabel", "regression", "ranking"], "What to learn.")
    labels: str | None = flags.text(None, "The labels, with commas between. By default, those found.")
    model: str = flags.text("linear", "linear, mlp, or FILE.py:FN where FN(hidden_units, outputs) gives a Keras head.")
    hidden_units: int = flags.integer(64, "The width of the first layer, unless the model is linear.", most=2**14)
    loss: str = flags.choice(["auto", "logistic", "hinge", "squared_hinge"], "auto is logistic, or squared error.")
    feature_scaling: str = flags.choice(["max_abs", "none"], "Whether large features are brought down to 1.")
    warm_start: str | None = flags.path("Begin a new run from this released model.")

    def __attrs_post_init__(self) -> None:
        if self.architecture == "custom" and ":" not in self.model:
            raise errors.UserError(f"`model` must be linear, mlp or FILE.py:FN, not {self.model!r}.")
        if self.label_values is not None and self.task in ("regression", "ranking"):
            raise errors.UserError(f"`labels` lists classes, and `task={self.task}` has none.")

    @property
    def architecture(self) -> str:
        return self.model if self.model in ("linear", "mlp") else "custom"

    @property
    def label_values(self) -> tuple[float, ...] | None:
        if self.labels is None:
            return None
        try:
            values = {float(word) for word in self.labels.split(",")}
        except ValueError:
            values = {math.nan}
        if not all(map(math.isfinite, values)):
            raise errors.UserError(f"`labels` must be numbers with commas between, such as -1,1, not {self.labels!r}.")
        return tuple(sorted(values))


@attrs.frozen
class Tuning:
    """The fields of `program_logic.recipe.Tuning`."""

    clients_per_round: int | None = flags.integer(None, "By default 50, or more where clients are small.")
    client_epochs: int = flags.integer(1, "Passes over its rows that a client makes in a round.", most=10_000)
    client_batch_size: int | None = flags.integer(None, "By default 32, and 128 for ranking.", most=2**20)
    client_learning_rate: float | None = flags.number(None, "By default, from the rows' norms.")
    l2: float | None = flags.number(None, "The L2 penalty on the mean loss. By default 0.5 / rows.", zero=True)
    proximal_strength: float = flags.number(0.0, "FedProx's pull toward the round's starting model.", zero=True)
    shuffle: bool = flags.switch(True, "Shuffle each client's rows in every epoch. --noshuffle keeps file order.")
    server_optimizer: str = flags.choice(
        ["adam", "sgd", "sgdm", "adamw", "adagrad", "yogi", "rmsprop", "adafactor"], "What applies the mean update."
    )
    server_learning_rate: float | None = flags.number(None, "By default, from the optimizer and the model.")
    server_schedule: str = flags.choice(["cosine", "constant"], "How the server's rate changes over the run.")


@attrs.frozen
class Rounds:
    total_rounds: int = flags.integer(200, "Raise it to train a finished run further.")
    seed: int = flags.integer(0, "Fixes cohorts, shuffles and initial weights.", 0, 2**63 - 1)
    max_round_retries: int = flags.integer(3, "How often a discarded round is tried again with a new cohort.", 0)
    should_discard_round: str | None = flags.text(None, "FILE.py:FN; a true FN(output) discards the round.")
    update_dtype: str = flags.choice(["float32", "bfloat16"], "How sites send their sums.")


@attrs.frozen
class Outputs:
    output_dir: str | None = flags.path("By default fedlight-run, or fedlight-demo for the demo.")
    checkpoint_every_k_rounds: int = flags.integer(50, "A checkpoint is also written at the end.", 0)
    keep_checkpoints: int = flags.integer(3, "How many checkpoints to keep; 0 keeps all.", 0)
    keep_every_k: int = flags.integer(1, "Besides the newest, keep only checkpoints of rounds divisible by this.")
    evaluate_every_n_rounds: int = flags.integer(20, "0 evaluates only at the end.", 0)
    release_every_n_rounds: int = flags.integer(0, "Also release the model this often, to models/.", 0)


@attrs.frozen
class Runtime:
    runtime: str = flags.choice(
        ["embedded", "tff", "remote"], "In this process, on a local TFF worker, or on --workers."
    )
    workers: str | None = flags.text(None, "SITE=HOST:PORT,... of running workers.")
    tls_dir: str | None = flags.path("The coordinator's folder of certificates, for --workers.")
    worker_deadline: float = flags.number(300.0, "The seconds that one call to a worker may take.")
    max_worker_retries: int = flags.integer(6, "How often a call is repeated after a worker went down.", 0)
    cache_mb: int = flags.integer(4096, "The memory for parsed clients, in MiB; on a worker, for each.", 0)

    def __attrs_post_init__(self) -> None:
        if self.workers and self.runtime != "remote":
            raise errors.UserError("`workers` needs `runtime=remote`.")


@attrs.frozen
class Privacy:
    dp_epsilon: float | None = flags.number(None, "Cover all that is released by this client-level guarantee.")
    dp_delta: float | None = flags.number(None, "The guarantee's delta; well below 1 / clients.", below=1)
    dp_clip: float | None = flags.number(None, "A fixed bound on each client's update. By default it adapts.")

    def __attrs_post_init__(self) -> None:
        if (self.dp_epsilon is None) != (self.dp_delta is None) or (self.dp_clip and not self.dp_epsilon):
            raise errors.UserError("A private run needs both `dp_epsilon` and `dp_delta`.")


@attrs.frozen
class Settings:
    data: Data = attrs.field(factory=Data)
    reading: Reading = attrs.field(factory=Reading)
    model: Model = attrs.field(factory=Model)
    tuning: Tuning = attrs.field(factory=Tuning)
    rounds: Rounds = attrs.field(factory=Rounds)
    outputs: Outputs = attrs.field(factory=Outputs)
    runtime: Runtime = attrs.field(factory=Runtime)
    privacy: Privacy = attrs.field(factory=Privacy)

    def __attrs_post_init__(self) -> None:
        if self.data.train_data is None and (self.data.test_data or self.runtime.workers):
            raise errors.UserError("`train_data` is missing.")
        if self.privacy.dp_epsilon and self.rounds.update_dtype != "float32":
            raise errors.UserError("A private run needs `update_dtype=float32`: rounding would break the clip's bound.")
        if "" in (self.data.train_data, self.data.test_data, self.outputs.output_dir):
            raise errors.UserError("`train_data`, `test_data` and `output_dir` cannot be empty. Is a variable unset?")

    @property
    def output_dir(self) -> str:
        return self.outputs.output_dir or ("fedlight-run" if self.data.train_data else "fedlight-demo")
