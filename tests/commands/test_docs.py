"""The index of the API is complete and true, and the docs' links lead somewhere."""

import ast
import re
from importlib import import_module
from pathlib import Path

import pytest
from processes import exit_codes

import oslo_ext

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
INDEX = {
    (module, name)
    for names, module in re.findall(
        r"^\| (`.*?`) \| `([\w.]+)` \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE
    )
    for name in re.findall(r"\w+", names)
}


def test_every_exported_name_is_in_the_index():
    exported = {*oslo_ext.__all__, *oslo_ext.functional.__all__}
    assert exported - {name for _, name in INDEX} == set()


def test_every_name_that_the_docs_or_examples_import_is_in_the_index():
    sources = [path.read_text() for path in ROOT.glob("examples/*.py")]
    for page in PAGES:
        sources += re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    imported = {
        (node.module, alias.name)
        for source in sources
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("oslo_ext")
        for alias in node.names
    }
    assert imported - INDEX - {("oslo_ext", "functional")} == set()


def test_every_name_in_the_index_exists_and_has_a_docstring():
    assert [name for at, name in INDEX if not getattr(import_module(at), name).__doc__] == []


def test_each_job_can_be_the_first_that_a_program_imports():
    for name in "denoise_panorama", "denoise_map", "denoise_depth":
        module = getattr(oslo_ext, name).__module__
        assert exit_codes(import_module, (module,)) == [0], module


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]
