"""The kinds of flags that several commands use."""

import argparse
import csv
from pathlib import Path


def split_commas(text: str) -> list[str]:
    """Splits `text` as one CSV row, so a value that contains a comma goes in double quotes."""
    try:
        fields = next(csv.reader([text], skipinitialspace=True, strict=True), [])
    except csv.Error as error:
        raise argparse.ArgumentTypeError(
            f"{text!r:.80} has a line break or an unbalanced quote; separate the values with commas"
        ) from error
    return [field.strip(" ") for field in fields if field]


def split_integers(text: str) -> list[int]:
    try:
        return [int(field) for field in split_commas(text)]
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"expected integers such as 0,1,2, got {text!r}") from error


class StoreOnce(argparse.Action):
    """Rejects a second value, which would silently replace the first."""

    def __call__(
        self, parser: object, namespace: argparse.Namespace, value: object, flag: object = None
    ) -> None:
        if getattr(namespace, self.dest) is not None:
            raise argparse.ArgumentError(self, "may be given only once")
        setattr(namespace, self.dest, value)


def add_plugin_flag(parser: argparse.ArgumentParser) -> None:
    add_files_flag(parser, "--plugin", "a Python file that registers a model or a metric")


def add_files_flag(parser: argparse._ActionsContainer, flag: str, description: str | None = None) -> None:
    parser.add_argument(flag, action="append", default=[], type=Path, metavar="FILE", help=description)
