"""Data sets. A table goes through `readers`, then `build` (normalize, validate, index), then `splits`."""
