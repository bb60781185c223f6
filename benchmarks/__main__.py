"""Runs a benchmark by name, as in `python benchmarks depth/speed --help`. With none, lists them."""

import ast
import runpy
import sys
from pathlib import Path

FOLDER = Path(__file__).parent
SCRIPTS = {
    str(path.relative_to(FOLDER).with_suffix("")): path
    for path in sorted(FOLDER.rglob("[a-z]*.py"))
    if 'if __name__ == "__main__":' in path.read_text()
}

if len(sys.argv) < 2 or sys.argv[1] not in SCRIPTS:
    for name, path in SCRIPTS.items():
        summary = ast.get_docstring(ast.parse(path.read_text())) or ""
        print(f"{name:24} {summary.splitlines()[0]}")
    sys.exit(f"there is no benchmark {sys.argv[1]!r}" if sys.argv[1:] else 0)
del sys.argv[0]
runpy.run_path(str(SCRIPTS[sys.argv[0]]), run_name="__main__")
