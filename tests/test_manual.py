"""Tests that the manual's Python and command examples run, and that its reference is current."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from generate_reference import REFERENCE_PATH, render_reference

from partialout.cli import main

PROJECT_ROOT = Path(__file__).parents[1]
CODE_BLOCK_PATTERN = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES_WITH_EXAMPLES = [
    page
    for page in sorted([*PROJECT_ROOT.glob("*.md"), *PROJECT_ROOT.glob("docs/**/*.md")])
    if CODE_BLOCK_PATTERN.search(page.read_text(encoding="utf-8"))
]


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(PROJECT_ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for language, code in CODE_BLOCK_PATTERN.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
            continue
        for line in re.findall(r"(?:^|&& )(partialout .*)", code.replace("\\\n", ""), re.MULTILINE):
            monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True))
            with pytest.raises(SystemExit) as exit_info:
                main()
            assert exit_info.value.code == (2 if "# refused" in line else 0), line


def test_reference_is_up_to_date():
    is_current = REFERENCE_PATH.read_text(encoding="utf-8") == render_reference()
    assert is_current, "docs/reference.md is stale. Run `python tools/generate_reference.py`."
