"""Exit statuses, signals and the compilation cache."""

import os
import subprocess
import sys

import jax.numpy as jnp
import pytest
import support

from listrec_jax.cli import compilation_cache, process


def run_script(script, *arguments, stdout=subprocess.PIPE, **environment):
    return subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(support.ROOT)} | environment,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        timeout=200,
    )


@pytest.mark.parametrize(
    ("error", "expected"),
    [(MemoryError(), "error: out of memory\n"), (MemoryError("8 GiB"), "error: out of memory: 8 GiB\n")],
)
def test_memory_error_has_a_message(capsys, error, expected):
    def raise_error():
        raise error

    assert process.run_program(raise_error) == 1
    assert capsys.readouterr().err == expected


WRITE_SCRIPT = """
import resource, sys
from listrec_jax.cli import output, process
resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))
sys.exit(process.run_program(lambda: output.write_output("x" * 2000)))
"""


@pytest.mark.parametrize("unbuffered", ["1", ""])
def test_truncated_output_fails(tmp_path, unbuffered):
    with (tmp_path / "output").open("w") as file:
        result = run_script(
            WRITE_SCRIPT, stdout=file, PYTHONUNBUFFERED=unbuffered, PYTHONDONTWRITEBYTECODE="1"
        )
    assert result.returncode == 1
    assert result.stderr.startswith("error: ") and len(result.stderr.splitlines()) == 1


def test_closed_pipe_fails_silently():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    result = run_script(WRITE_SCRIPT, stdout=write_descriptor)
    os.close(write_descriptor)
    assert (result.returncode, result.stderr) == (141, "")


SIGTERM_SCRIPT = """
import os, signal, sys, time
from listrec_jax.cli import process

def run_until_terminated():
    try:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(600)
    finally:
        print("cleaned up", flush=True)
        time.sleep(float(sys.argv[1]))

process.CLEANUP_TIMEOUT_SECONDS = float(sys.argv[2])
sys.exit(process.run_program(run_until_terminated))
"""


@pytest.mark.parametrize(("cleanup_seconds", "timeout_seconds"), [(0, 600), (600, 2)])
def test_sigterm_runs_cleanup_and_ends_process(cleanup_seconds, timeout_seconds):
    result = run_script(SIGTERM_SCRIPT, cleanup_seconds, timeout_seconds)
    assert (result.returncode, result.stdout) == (143, "cleaned up\n")
    assert "Traceback" not in result.stderr


COMPILE_SCRIPT = """
import os, pathlib, sys
from listrec_jax.cli import compilation_cache, process

del os.environ["JAX_COMPILATION_CACHE_DIR"]

def compile_twice():
    with process.prepare_imports():
        import jax
    assert jax.config.jax_compilation_cache_max_size == compilation_cache.MAX_CACHE_BYTES
    function = jax.jit(lambda x: x + 1)
    function(1)
    (entry,) = pathlib.Path(os.environ["XDG_CACHE_HOME"]).glob("listrec/jax/*-cache")
    entry.write_bytes(entry.read_bytes()[:10])
    jax.clear_caches()
    assert function(1) == 2 and entry.stat().st_size > 10

sys.exit(process.run_program(compile_twice))
"""


def test_cache_is_bounded_and_truncated_entry_is_rewritten(tmp_path):
    result = run_script(COMPILE_SCRIPT, XDG_CACHE_HOME=str(tmp_path))
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr


def test_cache_directory_set_by_user_is_not_bounded(monkeypatch):
    monkeypatch.setattr(os, "environ", {"JAX_COMPILATION_CACHE_DIR": "shared"})
    compilation_cache.enable_cache()
    assert "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ


def test_xla_out_of_memory_has_a_message(capsys):
    def allocate_too_much():
        jnp.zeros(2**45).block_until_ready()

    assert process.run_program(allocate_too_much) == 1
    errors = capsys.readouterr().err
    assert errors.startswith("error: out of memory") and errors.count("\n") == 1


NO_HOME_SCRIPT = """
import os, pwd, sys

def raise_key_error(user):
    raise KeyError(user)

pwd.getpwuid = raise_key_error
for name in ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "JAX_COMPILATION_CACHE_DIR"):
    os.environ.pop(name, None)
from listrec_jax.cli import main
print(main(sys.argv[1:]), os.environ.get("JAX_COMPILATION_CACHE_DIR"))
"""


def test_command_runs_without_a_home_directory(tmp_path):
    flags = "--config=glb", f"--config.data.path={support.CASES / 'bookclub'}", f"--workdir={tmp_path}"
    assert support.run_python("-c", NO_HOME_SCRIPT, "train", *flags).endswith("0 None\n")
