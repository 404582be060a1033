"""Runs the snippets of the manual and the notebooks, and checks the generated pages."""

import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import IPython
import nbclient
import nbformat
import pytest
import support
from IPython.core.inputtransformer2 import TransformerManager
from support import ROOT

import listrec_jax as listrec

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
TIMEOUT_SECONDS = 300
NOTEBOOKS = sorted((ROOT / "colab").glob("*.ipynb"))


def find_snippets(page):
    """Returns (language, code) pairs. It skips `console` blocks, which install packages or need hardware."""
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@dataclasses.dataclass
class Shell:
    """Runs the lines of `sh` snippets. A line that ends with `&` starts a server, on a free loopback port."""

    cli: Callable
    cleanup: contextlib.ExitStack
    port: str = "0"

    def run_line(self, line):
        program, *arguments = shlex.split(line.replace("8000", self.port), comments=True)
        if arguments[-1] == "&":
            self.start_server(arguments[:-1])
        elif program == "listrec":
            status, _, stderr = self.cli(*arguments)
            assert status == 0, stderr
        else:
            assert program in ("python", "sh") or (program == "curl" and self.port != "0")
            path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
            environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "no_proxy": "*"}
            subprocess.run([program, *arguments], env=environment, check=True, timeout=TIMEOUT_SECONDS)

    def start_server(self, arguments):
        process = self.cleanup.enter_context(
            support.run_python("-m", "listrec_jax.cli", *arguments, wait=False)
        )
        self.cleanup.callback(process.kill)
        self.port = next(
            match[1] for line in process.stderr if (match := re.match(r"serving .*:(\d+)$", line))
        )


@pytest.fixture
def shell(cli):
    with contextlib.ExitStack() as cleanup:
        yield Shell(cli, cleanup)


def read_install_cell(path):
    return next(cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code")


@pytest.mark.parametrize("page", list(filter(find_snippets, PAGES)), ids=lambda page: page.name)
def test_snippets_run(page, shell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "configs", "configs")
    (tmp_path / "DIR").mkdir()
    for name, table in listrec.generate(**support.SMALL).tables.items():
        table.to_csv(f"DIR/{name}.csv", index=False)
    for language, code in find_snippets(page):
        if filename_match := re.match(r"# file: (\S+)", code):
            (tmp_path / filename_match[1]).write_text(code, "utf-8")
        elif language == "python":
            exec(code, {})
        else:
            for line in code.splitlines():
                shell.run_line(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_exist(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_generated_pages_are_up_to_date():
    render_pages = runpy.run_path(str(ROOT / "docs" / "generate.py"))["render_pages"]
    for filename, expected in render_pages().items():
        assert (ROOT / "docs" / "reference" / filename).read_text("utf-8") == expected, (
            "run `python docs/generate.py`"
        )


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_and_plots(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, timeout=300).execute(cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


def test_notebooks_have_the_same_install_cell():
    assert len(set(map(read_install_cell, NOTEBOOKS))) == 1


@pytest.mark.parametrize(("has_gpu", "is_upgraded"), [(True, True), (False, True), (True, False)])
def test_install_cell_replaces_cuda_plugin_and_restarts_after_upgrade(monkeypatch, has_gpu, is_upgraded):
    commands, numpy_distribution = [], mock.Mock(version="2.1")

    def run_magic(name, line):
        commands.append(line.format_map(namespace))
        if is_upgraded:
            numpy_distribution.version = "2.6"

    shell = mock.Mock(run_line_magic=run_magic)
    namespace = {"get_ipython": lambda: shell}
    cell = read_install_cell(NOTEBOOKS[0]).replace('SOURCE = ""', 'SOURCE = "checkout"')
    code = TransformerManager().transform_cell(cell)
    with monkeypatch.context() as patch:
        patch.setattr(IPython, "get_ipython", lambda: shell)
        patch.setattr(importlib.metadata, "distributions", lambda: [numpy_distribution])
        patch.setattr(importlib.util, "find_spec", {"jax_cuda12_plugin", "listrec_jax"}.__contains__)
        patch.setattr(shutil, "which", lambda program: has_gpu)
        with pytest.raises(RuntimeError, match="restarts") if is_upgraded else contextlib.nullcontext():
            exec(code, namespace)

    assert shell.kernel.do_shutdown.called == is_upgraded
    if has_gpu:
        assert commands == ["install --quiet checkout 'jax[cuda12]'"]
    else:
        assert commands == [
            "uninstall --quiet --yes jax-cuda12-plugin jax-cuda12-pjrt",
            "install --quiet checkout",
        ]
