"""The feature config: ml4ir's YAML, read into checked settings. It needs no TensorFlow."""

import json
import logging
import math
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

import attrs

from program_logic import errors

QID = "qid"
# The keys of a tf.train.Example that hold the sparse indices.
INDICES_KEY, VALUES_KEY = "indices", "values"
TOKEN_BUCKETS = 1 << 14
# What a row may cost whatever it holds: a padded list of tokens, or indices whose zeros must be written out.
MAX_DENSE_VALUES = 10_000

_INDICES = re.compile(r"f_([0-9]{1,20})(?:\s*(?:-|\.\.)\s*(?:f_)?([0-9]{1,20}))?")
_DTYPES = {
    **dict.fromkeys(["float", "float32", "float64", "double"], "float"),
    **dict.fromkeys(["int64", "int32", "int"], "int64"),
    **dict.fromkeys(["string", "str", "bytes"], "string"),
}
_KEYS = (
    *("name", "node_name", "dtype", "trainable", "log_at_inference"),
    *("preprocessing_info", "serving_info", "hash_buckets"),
)
# These describe ml4ir's own layers, records and metrics. A config that has them reads, with a warning.
_UNUSED_KEYS = (
    *("feature_layer_info", "tfrecord_type", "max_len", "shape"),
    *("is_group_metric_key", "is_secondary_label", "is_aux_label"),
)
_KINDS = {str: "text", bool: "true or false", int: "a whole number", list: "a list", dict: "a mapping"}


@attrs.frozen
class Step:
    """One call `fn(tensor, **args)`."""

    fn: str
    args: Mapping[str, Any] = attrs.field(factory=dict, hash=False)


@attrs.frozen
class Feature:
    """An index (`f_7`), a range of indices (`f_10-20`), the line's `qid`, or a field of its comment."""

    name: str
    node_name: str
    serving_name: str
    dtype: str
    default_value: str | int | float
    trainable: bool = True
    log_at_inference: bool = False
    required: bool = False
    steps: tuple[Step, ...] = ()
    hash_buckets: int = TOKEN_BUCKETS

    @property
    def indices(self) -> range:
        """The indices that it names: none, if it is a field."""
        return _indices(self.name)


@attrs.frozen
class FeatureConfig:
    features: tuple[Feature, ...] = ()


def load_feature_config(path: str | os.PathLike) -> FeatureConfig:
    """Reads and checks a YAML file. Functions and their arguments are checked by `Features`."""
    from program_logic.data.features import bounded_yaml

    document = bounded_yaml.load(os.fspath(path))
    try:
        return parse_feature_config(document)
    except errors.UserError as error:
        raise errors.UserError(f"{path}: {error}") from None


def parse_feature_config(document: Any) -> FeatureConfig:
    """Checks a list of features, bare or under `features`, given as plain lists and dicts."""
    if isinstance(document, list):
        document = {"features": document}
    if not isinstance(document, dict) or "name" in document:
        raise errors.UserError("expected a list of features, each starting with `- name:`, bare or under `features:`")
    _check_keys(document, ("features", "query_key", "rank", "label"))
    entries = [*_get(document, "features", list, [])]
    if rank := _get(document, "rank", dict, {}):
        entries.insert(0, rank)
    if key := _get(document, "query_key", dict, {}):
        name = key.get("name", QID)
        serving_info = {"name": name, **_get(key, "serving_info", dict, {})}
        entries.insert(0, {"node_name": name, "trainable": False, **key, "name": QID, "serving_info": serving_info})
    if _get(document, "label", dict, {}).get("preprocessing_info"):
        raise errors.UserError("label: preprocessing_info is not supported. The label is used as the line has it.")

    features = []
    for number, entry in enumerate(entries, 1):
        try:
            features.append(_feature(entry))
        except errors.UserError as error:
            name = entry.get("name", number) if isinstance(entry, dict) else number
            raise errors.UserError(f"feature {name}: {error}") from None
    _check_together(features)
    if unused := [key for key in (*_UNUSED_KEYS, "label") if any(key in entry for entry in (document, *entries))]:
        logging.getLogger("fedlight").warning("These ml4ir keys have no effect here: %s.", ", ".join(unused))
    return FeatureConfig(tuple(features))


def _feature(entry: Any) -> Feature:
    _check_keys(entry, _KEYS + _UNUSED_KEYS)
    serving = _get(entry, "serving_info", dict, {})
    _check_keys(serving, ("name", "required", "default_value"))
    name = _get(entry, "name", str, "")
    indices = _indices(name)
    if not indices and not re.fullmatch(r'[^\s=#"]+', name):
        raise errors.UserError("name must be an index (f_7), a range (f_10-20) or a comment's key, without spaces")
    trainable = _get(entry, "trainable", bool, True)
    dtype = _get(entry, "dtype", str, "float" if indices else "" if trainable else "string").lower()
    if not dtype:
        raise errors.UserError("a trainable field needs a dtype: float, int64 or string")
    if dtype not in _DTYPES:
        raise errors.UserError(f"unknown dtype {dtype!r}. {errors.nearest(dtype, _DTYPES)}")
    dtype = _DTYPES[dtype]
    if indices and dtype == "string":
        raise errors.UserError("an index holds a number, so its dtype cannot be string")
    default = _default(serving.get("default_value"), dtype)
    if indices and default:
        raise errors.UserError("an absent index is 0, so its default_value can only be 0")
    buckets = _get(entry, "hash_buckets", int, TOKEN_BUCKETS)
    if buckets < 1:
        raise errors.UserError("hash_buckets must be at least 1")
    return Feature(
        name=name,
        node_name=_get(entry, "node_name", str, name),
        serving_name=_get(serving, "name", str, name),
        dtype=dtype,
        default_value=default,
        trainable=trainable,
        log_at_inference=_get(entry, "log_at_inference", bool, False),
        required=_get(serving, "required", bool, False),
        steps=tuple(map(_step, _get(entry, "preprocessing_info", list, []))),
        hash_buckets=buckets,
    )


def _indices(name: str) -> range:
    found = _INDICES.fullmatch(name)
    if not found:
        return range(0)
    first, last = int(found[1]), int(found[2] or found[1])
    if not first <= last < 2**63 - 1:
        raise errors.UserError("a range must ascend, and a named index must be below 2^63 - 1")
    return range(first, last + 1)


def _step(entry: Any) -> Step:
    _check_keys(entry, ("fn", "args"))
    if not _get(entry, "fn", str, ""):
        raise errors.UserError("each step of preprocessing_info needs an fn")
    args = _get(entry, "args", dict, {})
    try:
        json.dumps(args, sort_keys=True)  # They are recorded in checkpoints and in the model.
    except TypeError:
        raise errors.UserError("args can hold only text, numbers, true, false, null, lists and mappings") from None
    return Step(entry["fn"], args)


def _default(value: Any, dtype: str) -> str | int | float:
    if dtype == "string":
        if not isinstance(value, str | None):
            raise errors.UserError("default_value must be text, as the dtype is string. Put it in quotes.")
        return value or ""
    value = 0 if value is None else value
    limit = 2**63 if dtype == "int64" else 3.4e38
    if not isinstance(value, int | float) or not abs(value) < limit or (dtype == "int64" and math.modf(value)[0]):
        raise errors.UserError(f"default_value must be a finite number that fits the dtype, {dtype}")
    return int(value) if dtype == "int64" else float(value)


def _check_together(features: list[Feature]) -> None:
    node_names = set()
    served: dict[str, tuple[str, str]] = {}
    for feature in features:
        if feature.node_name in node_names:
            raise errors.UserError(f"two features are called {feature.node_name}. Give one another node_name.")
        node_names.add(feature.node_name)
        source = (feature.name, feature.dtype)
        if (
            feature.serving_name in (INDICES_KEY, VALUES_KEY)
            or served.setdefault(feature.serving_name, source) != source
        ):
            raise errors.UserError(
                f"feature {feature.name}: the serving name {feature.serving_name} is taken. Set serving_info.name."
            )


def _check_keys(entry: Any, valid: Collection[str]) -> None:
    if not isinstance(entry, dict):
        raise errors.UserError(f"expected a mapping with keys such as `{next(iter(valid))}:`")
    for key in entry:
        if key not in valid:
            raise errors.UserError(f"unknown key {key!r}. {errors.nearest(str(key), valid)}")


def _get(entry: dict, key: str, kind: type, default: Any) -> Any:
    value = entry.get(key)
    if value is not None and type(value) is not kind:
        raise errors.UserError(f"{key} must be {_KINDS[kind]}")
    return default if value is None else value
