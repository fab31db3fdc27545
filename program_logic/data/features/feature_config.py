"""The feature config: ml4ir's YAML, read into checked settings. It needs no TensorFlow."""

import json
import logging
import os
import re
from collections.abc import Mapping
from typing import Any

import attrs

from program_logic import errors
from program_logic.data.features import bounded_yaml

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
# These describe ml4ir's own layers, records and metrics. A config that has them reads, with a warning.
_UNUSED_KEYS = (
    *("feature_layer_info", "tfrecord_type", "max_len", "shape"),
    *("is_group_metric_key", "is_secondary_label", "is_aux_label"),
)
_KEYS = {"name": str, "node_name": str, "dtype": str, "trainable": bool, "log_at_inference": bool, "hash_buckets": int}
_KINDS = {str: "text", bool: "true or false", int: "a whole number", list: "a list", dict: "a mapping"}


def _dtype(name: str) -> str:
    return _DTYPES.get(name.lower(), name.lower())


@attrs.frozen
class Step:
    """One call `fn(tensor, **args)`."""

    fn: str = attrs.field(default="")
    args: Mapping[str, Any] = attrs.field(factory=dict, hash=False)

    @fn.validator
    def _check(self, *_: object) -> None:
        _require(self.fn, "each step of preprocessing_info needs an fn")
        try:
            json.dumps(self.args, sort_keys=True)  # They are recorded in checkpoints and in the model.
        except TypeError:
            raise errors.UserError("args can hold only text, numbers, true, false, null, lists and mappings") from None


@attrs.frozen
class Feature:
    """An index (`f_7`), a range of indices (`f_10-20`), the line's `qid`, or a field of its comment."""

    name: str = attrs.field()
    node_name: str
    serving_name: str
    dtype: str = attrs.field(converter=_dtype)
    default_value: Any = None  # Becomes a value of the dtype.
    trainable: bool = True
    log_at_inference: bool = False
    required: bool = False
    steps: tuple[Step, ...] = ()
    hash_buckets: int = attrs.field(default=TOKEN_BUCKETS)

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "default_value", _default(self.default_value, self.dtype))

    @property
    def indices(self) -> range:
        """The indices that it names: none, if it is a field."""
        if not (found := _INDICES.fullmatch(self.name)):
            return range(0)
        first, last = int(found[1]), int(found[2] or found[1])
        _require(first <= last < 2**63 - 1, "a range must ascend, and a named index must be below 2^63 - 1")
        return range(first, last + 1)

    @name.validator
    def _check_name(self, _: object, name: str) -> None:
        valid = self.indices or re.fullmatch(r'[^\s=#"]+', name)
        _require(valid, "name must be an index (f_7), a range (f_10-20) or a comment's key, without spaces")

    @dtype.validator
    def _check_dtype(self, _: object, dtype: str) -> None:
        _require(dtype, "a trainable field needs a dtype: float, int64 or string")
        if dtype not in _DTYPES:
            raise errors.UserError(f"unknown dtype {dtype!r}. {errors.nearest(dtype, _DTYPES)}")
        if self.indices:
            _require(dtype != "string", "an index holds a number, so its dtype cannot be string")
            _require(not self.default_value, "an absent index is 0, so its default_value can only be 0")

    @hash_buckets.validator
    def _check_buckets(self, _: object, buckets: int) -> None:
        _require(buckets >= 1, "hash_buckets must be at least 1")


@attrs.frozen
class FeatureConfig:
    """What a YAML file declares.

    Attributes:
        features: with distinct node names. Two may share a serving name only if they read the same thing.
        labels_to_clicks: makes a label 1 where it is its query's highest, and 0 elsewhere.
    """

    features: tuple[Feature, ...] = attrs.field(default=())
    labels_to_clicks: bool = False

    @features.validator
    def _check_names(self, _: object, features: tuple[Feature, ...]) -> None:
        named: dict[str, int] = {}
        served: dict[str, object] = {INDICES_KEY: None, VALUES_KEY: None}
        for number, each in enumerate(features):
            if named.setdefault(each.node_name, number) != number:
                raise errors.UserError(f"two features are called {each.node_name}. Give one another node_name.")
            if served.setdefault(each.serving_name, (each.name, each.dtype)) != (each.name, each.dtype):
                taken = f"the serving name {each.serving_name} is taken"
                raise errors.UserError(f"feature {each.name}: {taken}. Set serving_info.name.")


def load_feature_config(path: str | os.PathLike) -> FeatureConfig:
    """Reads the YAML file at `path`. Raises `UserError` for a mistake in it; `Features` checks its functions."""
    document = bounded_yaml.load(os.fspath(path))
    with errors.prefixed(path):
        return parse_feature_config(document)


def parse_feature_config(document: Any) -> FeatureConfig:
    """Checks a list of features, bare or under `features`, given as plain lists and dicts."""
    if isinstance(document, list):
        document = {"features": document}
    if not isinstance(document, dict) or "name" in document:
        raise errors.UserError("expected a list of features, each starting with `- name:`, bare or under `features:`")
    given = _checked(document, features=list, query_key=dict, rank=dict, label=dict)
    entries = [*filter(None, [given.get("rank")]), *given.get("features", [])]
    if key := given.get("query_key"):
        name = key.get("name", QID)
        serving_info = {"name": name, **_checked_entry(key).get("serving_info", {})}
        entries.insert(0, {"node_name": name, "trainable": False, **key, "name": QID, "serving_info": serving_info})
    with errors.prefixed("label"):
        clicks = _makes_clicks(given.get("label", {}))
    features = []
    for number, entry in enumerate(entries, 1):
        with errors.prefixed(f"feature {entry.get('name', number) if isinstance(entry, dict) else number}"):
            features.append(_feature(_checked_entry(entry)))
    config = FeatureConfig(tuple(features), clicks)
    unused = [key for key in _UNUSED_KEYS if any(key in entry for entry in entries)]
    if unused := unused + ["label"] * ("label" in document and not clicks):
        logging.getLogger("fedlight").warning("These ml4ir keys have no effect here: %s.", ", ".join(unused))
    return config


def _makes_clicks(label: dict[str, Any]) -> bool:
    """Of ml4ir's two functions for labels, `one_hot_vectorize_label` is what every multiclass model here does."""
    steps = _checked({"preprocessing_info": label.get("preprocessing_info")}, preprocessing_info=list)
    names = {Step(**_checked(step, fn=str, args=dict)).fn for step in steps.get("preprocessing_info", [])}
    known = "convert_label_to_clicks", "one_hot_vectorize_label"
    _require(names <= {*known}, f"its preprocessing_info can hold only {' and '.join(known)}")
    return known[0] in names


def _feature(entry: dict[str, Any]) -> Feature:
    name = entry.get("name", "")
    serving = _checked(entry.get("serving_info", {}), name=str, required=bool, default_value=object)
    serving.setdefault("default_value", entry.get("default_value"))
    dtype = "float" if _INDICES.fullmatch(name) else "" if entry.get("trainable", True) else "string"
    steps = tuple(Step(**_checked(step, fn=str, args=dict)) for step in entry.get("preprocessing_info", []))
    given = {"name": name, "node_name": name, "dtype": dtype} | {key: entry[key] for key in _KEYS if key in entry}
    return Feature(serving_name=serving.pop("name", name), steps=steps, **given, **serving)


def _default(value: Any, dtype: str) -> Any:
    if value in (0, ""):  # ml4ir's configs write either for "nothing", whatever the dtype.
        value = None
    if dtype == "string":
        _require(isinstance(value, str | None), "default_value must be text, as the dtype is string. Put it in quotes.")
        return value or ""
    value = 0 if value is None else value
    limit = 2**63 if dtype == "int64" else 3.4e38
    fits = isinstance(value, int | float) and abs(value) < limit and not (dtype == "int64" and value % 1)
    _require(fits, f"default_value must be a finite number that fits the dtype, {dtype}")
    return int(value) if dtype == "int64" else float(value)


def _checked_entry(entry: Any) -> dict[str, Any]:
    return _checked(
        entry,
        **_KEYS,
        preprocessing_info=list,
        serving_info=dict,
        **dict.fromkeys(("default_value", *_UNUSED_KEYS), object),
    )


def _checked(entry: Any, **kinds: type) -> dict[str, Any]:
    """The mapping `entry` without its nulls. Each key must be in `kinds`, and its value of that type."""
    _require(isinstance(entry, dict), f"expected a mapping with keys such as `{next(iter(kinds))}:`")
    for key, value in entry.items():
        if key not in kinds:
            raise errors.UserError(f"unknown key {key!r}. {errors.nearest(str(key), kinds)}")
        if value is not None and kinds[key] not in (type(value), object):
            raise errors.UserError(f"{key} must be {_KINDS[kinds[key]]}")
    return {key: value for key, value in entry.items() if value is not None}


def _require(condition: object, message: str) -> None:
    if not condition:
        raise errors.UserError(message)
