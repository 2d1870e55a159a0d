"""The code and files of a custom method that its exported model contains."""

import json
import shutil

import pytest
from safetensors import safe_open

import study
from tests.custom_data import SOURCE_CLASSES
from tests.custom_methods import ADD_PATH, write_files, write_method
from tests.photos import write_class_directories
from tests.studies import run_without_ray
from trainables.errors import InputError
from trainables.methods.prediction_code import extract_prediction_code
from trainables.user_code.method_code import UserCode


def test_model_reads_its_data_file_from_the_project_or_from_beside_it(tmp_path):
    write_files(tmp_path, {"project/prior.txt": "secret"})
    write_class_directories(tmp_path / "new", SOURCE_CLASSES)
    path = write_method(tmp_path, in_add_heads="(Path(__file__).parent / 'prior.txt').read_text()")
    model = study.export(run_without_ray(path, tmp_path / "out").output_directory, model=True)[-1]
    assert b"secret" not in model.read_bytes()
    expected = study.predict(model, tmp_path / "new", trust_code=True)
    copy = shutil.copy(model, tmp_path)
    with pytest.raises(InputError, match=f"copy it .*{tmp_path / 'prior.txt'}"):
        study.predict(copy, tmp_path / "new", trust_code=True)
    shutil.copy(tmp_path / "project" / "prior.txt", tmp_path)
    assert study.predict(copy, tmp_path / "new", trust_code=True).equals(expected)


def test_model_contains_only_the_code_that_prediction_needs(tmp_path, capsys):
    files = {
        "project/credentials.py": "TOKEN = 'secret-1'\ndef log_in(token): pass",
        "common/scoring.py": "# secret-2\nKEY = 'secret-3'\nSCALE = 2\ndef score(x): return -SCALE * x.amax(1)",
    }
    write_files(tmp_path, files)
    path = write_method(
        tmp_path,
        header=f"{ADD_PATH}\nimport credentials, scoring\ncredentials.log_in(scoring.KEY)",
        in_loss="self.upload('secret-4')",
        members="def upload(self, key): return credentials.TOKEN\n"
        "    def unknown_score(self, features, logits): return scoring.score(logits)",
    )
    model = study.export(run_without_ray(path, tmp_path / "out").output_directory, model=True)[-1]
    assert b"secret" not in model.read_bytes()
    with safe_open(model, "numpy") as file:
        assert len(json.loads(file.metadata()["uda-study"])["code"]["sources"]) == 2
    assert "mine.py, scoring.py" in capsys.readouterr().out
    shutil.rmtree(tmp_path / "common")
    write_class_directories(tmp_path / "new", SOURCE_CLASSES)
    assert (study.predict(model, tmp_path / "new", trust_code=True)["unknown_score"] != 0).all()


SLICED_METHOD = """
from trainables.methods.contract import Method
{}
class Mine(Method):
    threshold = 0
    def add_heads(self): pass
    def logits(self, features): return {}
    def unknown_score(self, features, logits): pass
    def loss(self, batch): return TOKEN
    def get_seven(self): return 7
"""


@pytest.mark.parametrize(
    ("header", "expression", "sources"),
    [
        ("from a import *", "X", {"a.py": "from b import *", "b.py": "X = 7\nTOKEN = 'secret'"}),
        ("import p.a, p.b", "p.a.X", {"p/a.py": "X = 7", "p/b.py": "TOKEN = 'secret'"}),
        ("from p import X, TOKEN", "X", {"p/__init__.py": "from .a import X, TOKEN", "p/a.py": "X=7\nTOKEN='secret'"}),
        ("import a", "getattr(a, 'x'.upper())", {"a.py": "X = 7"}),
        ("import a\na.X = 7", "a.get()", {"a.py": "X = 1\nTOKEN = 'secret'\ndef get(): return X"}),
        ("import features", "features + 7", {"features.py": "TOKEN = 'secret'"}),
        ("TOKEN = 'secret'", "getattr(self, 'get_' + 'seven')()", {}),
        ("import importlib", "importlib.import_module('a').X", {"a.py": "X = 7"}),
        ("X = 7", "globals()['X']", {}),
        ("import inspect\ndef f(): 7", "int(inspect.getsource(f).split()[-1])", {}),
        ("try:\n    from a import X\nexcept ImportError:\n    X = 0", "X", {"a.py": "X = 7\nTOKEN = 'secret'"}),
        ("X = 7\nif __name__ == '__main__':\n    X = 'secret'", "X", {}),
        (
            "from registry import HEADS\nimport plugins",
            "HEADS['seven']()",
            {
                "registry.py": "HEADS = {}\ndef register(f): HEADS[f.__name__] = f",
                "plugins.py": "import heads\nTOKEN = 'secret'",
                "heads.py": "from registry import register\n@register\ndef seven(): return 7",
            },
        ),
    ],
)
def test_extracted_code_computes_the_same_value(header, expression, sources, tmp_path):
    code = {"entry": "mine.py", "sources": {"mine.py": SLICED_METHOD.format(header, expression), **sources}}
    for _ in range(2):  # once for a run's weights file, and again for an export
        code = extract_prediction_code(code, "Mine")
        assert "secret" not in str(code)
        with UserCode(tmp_path, **code).isolate_modules() as loaded:
            assert loaded.import_entry_module().Mine(None, None, None).logits(0) == 7


def test_dynamic_attribute_of_a_library_retains_no_training_code():
    source = SLICED_METHOD.format("import torch", "getattr(torch.nn, self.name)")
    source += "    def get_token(self): return 'secret'"
    assert "secret" not in str(extract_prediction_code({"entry": "mine.py", "sources": {"mine.py": source}}, "Mine"))


def test_parent_imported_under_an_alias_retains_no_training_code():
    sources = {
        "mine.py": "from base import Mine as Parent\nclass Child(Parent): pass",
        "base.py": SLICED_METHOD.format("TOKEN = 'secret'", "7"),
    }
    assert "secret" not in str(extract_prediction_code({"entry": "mine.py", "sources": sources}, "Child"))
