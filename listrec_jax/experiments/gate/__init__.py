"""The checks that a candidate run must pass to replace the live one."""
