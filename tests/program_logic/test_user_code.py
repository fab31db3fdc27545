import pytest

from program_logic import errors, user_code


def test_functions_load_by_name_and_may_import_their_neighbours(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "unused")  # So that the path is restored afterwards.
    (tmp_path / "neighbour_of_functions.py").write_text("FACTOR = 2")
    source = "from neighbour_of_functions import FACTOR\ndef double(x): return FACTOR * x\ndef _hidden(): pass\n"
    (tmp_path / "a:b.py").write_text("\ufeff" + source + "if __name__ == '__main__': raise SystemExit")
    assert user_code.load_function(f"{tmp_path}/a:b.py:double")(4) == 8
    assert list(user_code.load_functions(f"{tmp_path}/a:b.py")) == ["double"]


@pytest.mark.parametrize(
    ("source", "spec", "message"),
    [
        ("", "mine.py", "Write FILE.py:FN"),
        ("", "other.py:f", "other.py: No such file"),
        ("def build_head(): pass", "mine.py:build_haed", "Did you mean 'build_head'"),
        ("\ndef f(:", "mine.py:f", "mine.py:2: not valid Python"),
        ("\n\nimport absent_module", "mine.py:f", "mine.py:3: ModuleNotFoundError"),
        ("raise SystemExit(0)", "mine.py:f", "mine.py:1: SystemExit"),
    ],
)
def test_a_mistake_gets_one_message(tmp_path, source, spec, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(errors.UserError, match=message):
        user_code.load_function(f"{tmp_path}/{spec}")
