import json
import resource
import subprocess
import sys

import attrs
import pytest

from program_logic import errors
from program_logic.data.features import bounded_yaml
from program_logic.data.features.feature_config import Feature, Step, load_feature_config

CLEAN = """\
- name: query_text
  node_name: query
  dtype: string
  log_at_inference: true
  preprocessing_info:
    - fn: split_and_pad_string
      args: {split_char: " ", max_length: 5}
  serving_info: {name: q, required: true, default_value: none}
- name: f_3-9
  preprocessing_info: [{fn: scale, args: {factor: 1e-3}}]
"""


@pytest.fixture
def load(tmp_path):
    def features(content):
        (tmp_path / "config.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_feature_config(tmp_path / "config.yaml")

    return features


def test_a_config_reads_with_defaults_and_is_json(load):
    config = load(CLEAN)
    split = Step("split_and_pad_string", {"split_char": " ", "max_length": 5})
    assert config.features == (
        Feature("query_text", "query", "q", "string", "none", log_at_inference=True, required=True, steps=(split,)),
        Feature("f_3-9", "f_3-9", "f_3-9", "float", 0.0, steps=(Step("scale", {"factor": 0.001}),)),
    )
    assert config.features[1].indices == range(3, 10)
    assert json.loads(json.dumps(attrs.asdict(config)))["features"][0]["serving_name"] == "q"


@pytest.mark.parametrize(
    "content", ["features:\n" + CLEAN, "\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), f"---\n{CLEAN}...\n"]
)
def test_a_config_saved_another_way_reads_the_same(load, content):
    assert load(content) == load(CLEAN)


def test_anchors_and_merges_work(load):
    config = load("- &base {name: a, dtype: float, trainable: no}\n- {<<: *base, name: b}")
    assert [(f.name, f.dtype, f.trainable) for f in config.features] == [("a", "float", False), ("b", "float", False)]


def test_merges_can_be_chained_and_still_refuse_a_repeated_key(load):
    chain = "- &a {name: a, dtype: float}\n- &b {<<: *a, name: b, trainable: no}\n- &c {<<: [*b, *a], name: c}\n"
    config = load("rank: {<<: &r {<<: {name: x, dtype: int}, name: r}}\nfeatures:\n" + chain + "- {<<: *r, name: d}")
    assert [(f.name, f.dtype, f.trainable) for f in config.features] == [
        ("r", "int64", True),
        ("a", "float", True),
        ("b", "float", False),
        ("c", "float", False),
        ("d", "int64", True),
    ]
    with pytest.raises(errors.UserError, match=":4: the key 'name' is repeated"):
        load(chain + "- {<<: {name: x, name: y}}")


def test_ml4irs_defaults_and_label_functions_read(load):
    config = load("""
        query_key: {name: key, dtype: string, default_value: 0}
        label: {name: kind, preprocessing_info: [{fn: one_hot_vectorize_label}], default_value: ""}
        features:
          - {name: a, dtype: float, default_value: 2.5}
          - {name: b, dtype: int64, default_value: 1, serving_info: {default_value: 7}}
        """)
    assert [feature.default_value for feature in config.features] == ["", 2.5, 7] and not config.labels_to_clicks
    assert load("label: {preprocessing_info: [{fn: convert_label_to_clicks, args: {dtype: int}}]}").labels_to_clicks


def test_ml4irs_other_keys_read_with_a_warning(load, caplog):
    config = load("""
        query_key: {name: query_id, dtype: string, trainable: false, log_at_inference: true, tfrecord_type: context}
        label: {name: clicked, dtype: int64}
        features:
          - {name: f_1, feature_layer_info: {type: numeric}, serving_info: {required: true, default_value: 0.0}}
        """)
    assert [(f.name, f.node_name, f.serving_name) for f in config.features] == [
        ("qid", "query_id", "query_id"),
        ("f_1", "f_1", "f_1"),
    ]
    assert "no effect here: feature_layer_info, tfrecord_type, label" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "expected a list of features"),
        ("name: f_1", "expected a list of features"),
        ("feature: []", "Did you mean 'features'"),
        ("- f_1", "feature 1: expected a mapping"),
        ("- {name: f_1, trainible: true}", "feature f_1: unknown key 'trainible'. Did you mean 'trainable'"),
        ("- {name: f_1, serving_info: {default: 0}}", "Did you mean 'default_value'"),
        ("- {name: f_1, preprocessing_info: [{fn: clip, arg: {}}]}", "Did you mean 'args'"),
        ("- {name: f_1, preprocessing_info: {fn: clip}}", "preprocessing_info must be a list"),
        ("- {name: f_1, preprocessing_info: [{fn: f, args: {a: !!set {b}}}]}", "args can hold only"),
        ("- {name: f_1, trainable: 'false'}", "trainable must be true or false"),
        ("- {name: f_1, dtype: flaot}", "Did you mean 'float'"),
        ("- {name: f_1, dtype: string}", "an index holds a number"),
        ("- {name: f_1, serving_info: {default_value: 3}}", "an absent index is 0"),
        ("label: {preprocessing_info: [{fn: natural_log}]}", "label: its preprocessing_info can hold only"),
        ("- {name: f_9-3}", "must ascend"),
        ("- {name: two words, dtype: string}", "name must be"),
        ("- {name: price}", "needs a dtype"),
        ("- {name: n, dtype: int64, serving_info: {default_value: 0.5}}", "default_value must be"),
        ("- {name: n, dtype: float, serving_info: {default_value: .nan}}", "default_value must be"),
        ("- {name: f_1}\n- {name: f_1}", "another node_name"),
        ("- {name: values, dtype: float}", "serving name values is taken"),
        ("- name: f_1\n  name: f_2", ":2: the key 'name' is repeated"),
        ("- name: f_1\n\tdtype: float", ":2: indent YAML with spaces"),
        ("- name:\u00a0f_1\n  dtype: float", ":1: the line has a no-break space"),
        ("```yaml\n- name: f_1\n```", ":1: remove the ```"),
        ("- name: [f_1", ":2: while parsing"),
        ("- !!python/object/apply:os.getcwd []", ":1: could not determine a constructor"),
        ("- !!int x", "a value cannot be read"),
        ("- !!bool x", "a value cannot be read"),
        (b"- name: caf\xe9 x", "Save it as UTF-8"),
    ],
)
def test_a_mistake_is_named(load, content, message):
    with pytest.raises(errors.UserError, match=f"config.yaml.*{message}"):
        load(content)


def bomb(entry):
    return "k0: &a0 {x: y}\n" + "".join(f"k{n}: &a{n} {entry % ', '.join([f'*a{n - 1}'] * 9)}\n" for n in range(1, 14))


OUTSIZED = {
    "size": ("# " + "x" * bounded_yaml.MAX_BYTES, "limit of 4 MiB"),
    "nesting": ("[" * 40 + "]" * 40, "limit of 32 levels"),
    "endless nesting": ("[" * 1_000_000, "nest"),
    "nesting by aliases": ("- &a0 []\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(5000)), "limit of 32 levels"),
    "values": ("[" + "1," * 1_000_000 + "]", "limit of 200,000 values"),
    "aliases": (bomb("[%s]"), "with aliases expanded"),
    "merges": (bomb("{<<: [%s]}"), "with aliases expanded"),
    "long text by aliases": (f"- &a '{'x' * 1_000_000}'\n" + "- *a\n" * 10_000, "with aliases expanded"),
    "cycle": ("&a [*a]", "no complete anchor"),
    "long number": ("- " + "1:" * 1_000_000 + "1", "limit of"),
}
REFUSE_ALL = """
import sys
from program_logic.data.features.feature_config import load_feature_config
from program_logic.errors import UserError
for path in sys.argv[1:]:
    try:
        load_feature_config(path)
    except UserError as error:
        print(error)
"""


def test_outsized_yaml_is_refused_under_a_cap_on_memory_and_time(tmp_path, pytestconfig):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (200 << 20, 200 << 20))
        resource.setrlimit(resource.RLIMIT_CPU, (5, 5))

    for name, (content, _) in OUTSIZED.items():
        (tmp_path / name).write_text(content)
    command = [sys.executable, "-c", REFUSE_ALL, *(tmp_path / name for name in OUTSIZED), "/dev/zero"]
    done = subprocess.run(
        command, preexec_fn=cap, capture_output=True, text=True, cwd=pytestconfig.rootpath, check=True
    )
    expected = [*(message for _, message in OUTSIZED.values()), "limit of 4 MiB"]
    for message, line in zip(expected, done.stdout.splitlines(), strict=True):
        assert message in line
