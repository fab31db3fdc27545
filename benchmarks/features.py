"""What a round and a whole run cost with each task, model and option, through `python -m program.main`.

A case changes only the flags that it shows. So, unless it says otherwise, it shuffles, scales, evaluates, writes
checkpoints and uses the default optimizer.
"""

import functools
from collections.abc import Iterator

from benchmarks import measure, script

_INPUTS = "benchmarks/inputs"
_PRIVATE = {"dp_epsilon": 2, "dp_delta": 1e-5, "labels": "-1,1"}
_SCORES = ("accuracy", "micro_f1", "rmse", "ndcg_at_10")

# Name: (workload, rounds, flags).
CASES: dict[str, tuple[str, int, dict[str, object]]] = {
    "binary": ("binary", 400, {}),
    "no_shuffle": ("binary", 400, {"shuffle": False}),
    "server_sgd": ("binary", 400, {"server_optimizer": "sgd"}),
    "hinge": ("binary", 400, {"loss": "hinge"}),
    "hashing": ("binary", 400, {"hash_buckets": 4096}),
    "evaluation": ("binary", 400, {"evaluate_every_n_rounds": 1}),
    "100_classes": ("multiclass", 100, {"task": "multiclass"}),
    "20_labels": ("multilabel", 100, {}),
    "regression": ("regression", 400, {}),
    "ranking": ("ranking", 400, {}),
    "dense_rows": ("dense", 400, {}),
    "mlp": ("binary", 100, {"model": "mlp"}),
    "keras_head": ("binary", 100, {"model": f"{_INPUTS}/functions.py:head"}),
    "text_field": ("words", 400, {"feature_config": f"{_INPUTS}/words.yaml"}),
    "custom_function": (
        "words",
        400,
        {"feature_config": f"{_INPUTS}/custom.yaml", "preprocessing_fns": f"{_INPUTS}/functions.py"},
    ),
    "private": ("narrow", 400, {**_PRIVATE, "num_features": 123}),
    "private_wide": ("wide", 100, {**_PRIVATE, "num_features": 1_000_000}),
    "defaults_text": ("text", 200, {}),
    "defaults_wide": ("wide", 200, {}),
    "tff_runtime": ("binary", 100, {"runtime": "tff"}),
}


def _run(name: str, setting: script.Setting) -> Iterator[script.Row]:
    workload, rounds, flags = CASES[name]
    done = measure.train(**setting.job(workload, rounds, **flags))
    score = next(f"{key} {done.summary['test'][key]:.3f}" for key in _SCORES if key in done.summary["test"])
    times = (done.round_ms, done.marks[0].seconds, done.process.seconds)
    yield name, workload, " ".join(f"`{word}`" for word in measure.words(flags)), done.summary["round"], *times, score


if __name__ == "__main__":
    header = ("Case", "Workload", "Flags", "Rounds", "ms a round", "To round 1, s", "Whole run, s", "Test score")
    script.run_cases(__doc__, header, {name: functools.partial(_run, name) for name in CASES})
