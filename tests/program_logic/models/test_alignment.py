import json

import attrs
import numpy as np
import pytest

from program_logic import Features, ModelSpec, load_feature_config
from program_logic.models import alignment

DOWN, UP, NO_FEATURES, NO_FIELDS = alignment.CAUSES


def counted(held, first):
    """The arguments for bool[rows, columns], whose first column is `first`."""
    used = np.flatnonzero(held.any(axis=0))
    return used + first, held.sum(axis=0)[used], len(held)


def verdict(train, file, shift=0, features=None, first=1):
    outline = alignment.outline(*counted(train, first), features or Features())
    return alignment.mismatch(outline, *counted(file, first + shift))


def one_hot(rng, rows, groups, shares):
    return np.eye(len(shares), dtype=bool)[rng.choice(len(shares), (rows, groups), p=shares)].reshape(rows, -1)


KINDS = {
    "dense": lambda rng, rows: np.ones((rows, 6), bool),
    "wide and dense": lambda rng, rows: np.ones((rows, 700), bool),
    "half empty": lambda rng, rows: rng.random((rows, 12)) < np.random.default_rng(1).uniform(0.3, 1, 12),
    "one-hot": lambda rng, rows: one_hot(rng, rows, 4, [0.3, 0.6, 0.1]),
    "words": lambda rng, rows: rng.random((rows, 2000)) < np.random.default_rng(1).permutation(1 / np.arange(1, 2001)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_shift_either_way_is_noticed_and_a_sample_of_any_size_is_not(kind):
    rng = np.random.default_rng(0)
    train, file = KINDS[kind](rng, 2000), KINDS[kind](rng, 200)
    assert (verdict(train, file, -1), verdict(train, file, 1, first=0)) == (DOWN, UP)
    assert not any(verdict(train, KINDS[kind](rng, rows)) for rows in (1, 1, 1, 2, 3, 10, 200))
    assert verdict(train, file, -1, Features(hash_buckets=4096)) is None


@pytest.mark.parametrize("groups", [1, 3, 40])
def test_a_client_of_the_rarer_categories_is_not_shifted(groups):
    rng = np.random.default_rng(0)
    assert verdict(one_hot(rng, 1000, groups, [0.9, 0.1]), one_hot(rng, 50, groups, [0, 1])) is None


def test_a_file_may_lack_some_columns_but_not_all():
    train = np.ones((100, 6), bool)
    assert verdict(train, train[:, :5]) is verdict(train, train[:, :1], 5) is verdict(train, ~train[:3]) is None
    assert verdict(train, train, 100) == verdict(train, ~train) == NO_FEATURES


def test_defaults_do_not_stand_in_for_missing_fields(tmp_path):
    (tmp_path / "config.yaml").write_text(
        "features:\n"
        "- {name: age, dtype: float, trainable: true}\n"
        "- {name: size, dtype: float, trainable: true, serving_info: {default_value: 3}}\n"
    )
    features, full = Features(config=load_feature_config(tmp_path / "config.yaml")), np.ones((100, 5), bool)
    assert verdict(full, full, features=features, first=0) is None
    assert verdict(full, full & [False, True, True, True, True], features=features, first=0) == NO_FIELDS
    assert verdict(full, full & [True, True, False, False, False], features=features, first=0) == NO_FEATURES


def test_the_outline_is_stored_with_the_model():
    spec = ModelSpec("ranking", 3, outline=alignment.outline(np.array([1, 2]), np.array([3, 1]), 3, Features()))
    assert ModelSpec(**json.loads(json.dumps(attrs.asdict(spec)))).outline == spec.outline
