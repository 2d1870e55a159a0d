"""Checks that the docs list every key and Python function, and that their links resolve."""

import inspect
import re
from dataclasses import fields
from pathlib import Path

import study
from search_spaces.built_in import list_built_in_ranges
from study.config.schema import ReportConfig, SearchConfig, StudyConfig, StudySettings
from trainables.methods.registry import METHODS

ROOT = Path(__file__).parents[2]


def list_anchors(page):
    headings = re.findall("^#+ (.*)", page.read_text(), re.MULTILINE)
    return [heading.lower().replace(" ", "-").replace("'", "") for heading in headings]


def test_study_file_page_documents_every_key():
    settings_classes = [StudySettings, *(method.Settings for method in METHODS.values())]
    expected_keys = {field.name for settings_class in settings_classes for field in fields(settings_class)}
    expected_keys |= {*StudyConfig.model_fields, *dict(list_built_in_ranges())} - {"report"}
    for block, config_class in (("search", SearchConfig), ("report", ReportConfig)):
        expected_keys |= {f"{block}.{key}" for key in config_class.model_fields}
    code_spans = set(re.findall("`([^`\n]+)`", (ROOT / "docs" / "study_file.md").read_text()))
    assert expected_keys - code_spans == set()


def test_relative_links_resolve_to_existing_files_and_anchors():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
            if anchor:
                assert anchor in list_anchors(page.parent / (target or page.name)), (page, anchor)


def test_python_page_documents_every_function_signature():
    page_text = (ROOT / "docs" / "python.md").read_text()
    for function_name in set(study.__all__) - {"InputError"}:
        parameters = inspect.signature(getattr(study, function_name)).parameters.values()
        parameter_list = ", ".join(
            f"{parameter.name}=" if parameter.kind is parameter.KEYWORD_ONLY else parameter.name
            for parameter in parameters
        )
        assert f"`{function_name}({parameter_list})`" in page_text
