import pytest

from program.site.policy import Policy, load_policy
from program_logic.errors import UserError


@pytest.fixture
def load(tmp_path):
    def write(text):
        (tmp_path / "policy.yaml").write_bytes(text.encode())
        return load_policy(str(tmp_path / "policy.yaml"))

    return write


def test_a_policy_as_people_save_it(load):
    text = "\ufeff# Ours.\r\nfolders: train\r\njobs:\r\n  - training\r\nmin_rows: 1_000\r\nfile_names: no\r\n"
    assert load(text) == Policy(folders=["train"], jobs=["training"], min_rows=1000, file_names=False)
    assert load("{}") == load_policy(None) == Policy(min_rows=10, approved=[])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lines of KEY: VALUE"),
        ("min_rows: ten", "min_rows must be a whole number"),
        ("min_rows: true", "min_rows must be a whole number"),
        ("min_rows: 50\nmin_rows: 1", "is repeated"),
        ("folder: [train]", "Did you mean 'folders'"),
        ("folders: [../other]", "stay in it"),
        ("folders:", r"write \[\] for none"),
        ("jobs: [train]", "statistics, training"),
        ("approved: [abc]", "SHA-256"),
        ("file_names: 'false'", "true or false"),
    ],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(UserError, match=f"policy.yaml.*{message}"):
        load(text)
