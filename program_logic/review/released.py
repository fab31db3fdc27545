"""A released model as a job, from which its computations can be built again, at a site too."""

import json
from typing import Any

import attrs

from program_logic import errors, options, processes
from program_logic import job as job_lib
from program_logic.data.features import builtin_functions
from program_logic.models.model import Weights
from program_logic.models.released import model_files


def load(directory: str, reading: job_lib.Reading, head: str | None = None) -> tuple[processes.Processes, Weights]:
    """The processes and the weights of the model in `directory`.

    Args:
      directory: The model's folder.
      reading: How to read files. What makes the columns is the model's own, whatever this says.
      head: `FILE.py:FN`, for a model with a Keras head.

    Raises:
      UserError: If the model is damaged, or needs code that is not given.
    """
    record, (spec, weights) = model_files.read_record(directory), model_files.read_model(directory)
    if spec.architecture == "custom" and not head:
        raise errors.UserError(f"{directory} has a Keras head. Name its function with `head=FILE.py:FN`.")
    features: dict[str, Any] = record.features | ({"weighted_labels": True} if reading.weighted_labels else {})
    if table := features.get("table"):  # These files may call the label, the weight or the query something else.
        named = {role: name for role in ("label", "weight", "query") if (name := getattr(reading, f"{role}_column"))}
        target = table["target"] | {"name": named.get("label", table["label"])}
        features["table"] = table | named | {"target": target}
    elif reading.label_column:
        raise errors.UserError(f"{directory} was trained on svmlight files, so `label_column` does not apply.")
    if reading.missing_values and not (table or features.get("missing_values")):
        raise errors.UserError(f"{directory} was trained without `missing_values`, so it cannot fill them in.")
    features["missing_values"] = [*features.get("missing_values", ()), *options.split_list(reading.missing_values)]
    if reading.repeated_indices != "error":
        features["repeated_indices"] = reading.repeated_indices
    job = job_lib.Job(
        attrs.evolve(reading, feature_config=None, feature_names=None),
        job_lib.Model(model=head if head and spec.architecture == "custom" else "linear"),
        released=json.loads(json.dumps({"spec": attrs.asdict(spec), "features": features})),
    )
    built = processes.build_processes(job.with_files())
    if _shapes(built.model.initial_weights(spread=0)) != _shapes(weights):
        raise errors.UserError(f"`head` gives weights of other shapes than {directory} has.")
    return built, weights


def custom_functions(directory: str) -> list[str]:
    """The preprocessing functions that the model in `directory` calls and that fedlight does not have."""
    features = model_files.read_record(directory).features["config"]["features"]
    called = {step["fn"] for feature in features for step in feature["steps"]}
    return sorted(called - builtin_functions.ON_TEXT.keys() - builtin_functions.ON_NUMBERS.keys())


def _shapes(weights: Weights) -> list[list[tuple[int, ...]]]:
    return [[each.shape for each in part] for part in weights]
