"""Runs the `listrec` command as `python -m listrec_jax.cli`."""

import sys

from listrec_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())
