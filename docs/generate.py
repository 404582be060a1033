"""Generates api.md, config.md and commands.md in `reference` from the code: `python docs/generate.py`."""

import argparse
import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path

from listrec_jax._internal.resources import MAX_INDEX
from listrec_jax._internal.schema import ConfigSection, Setting
from listrec_jax.cli.arguments import COMMANDS
from listrec_jax.config import CONFIG_SECTIONS, list_config_names, load_config
from listrec_jax.config.blends import BlendConfig
from listrec_jax.models.base import ConfiguredModel
from listrec_jax.models.hyperparameters import SearchSpace
from listrec_jax.models.registry import BUILT_IN_MODELS
from listrec_jax.serving import request

API_MODULES = (
    "listrec_jax",
    "listrec_jax.losses",
    "listrec_jax.training",
    "listrec_jax.coverage",
    "listrec_jax.nn",
    "listrec_jax.models.abilities",
)
NOTICE = "Generated from the code by `python docs/generate.py`. Do not edit it by hand."
MAX_SIGNATURE_LENGTH = 100
# The other methods of these classes serve the package itself, and can change in any release.
PUBLIC_METHODS = {
    "BucketPath": (),
    "Feedback": (
        "list_items",
        "item_lists",
        "list_words",
        "list_followers",
        "is_added",
        "get_histories",
        "get_sequences",
        "get_list_sequences",
    ),
    "Histories": (
        "is_known",
        "users",
        "get_user_indices",
        "get_sequences",
        "take_rows",
        "from_unknown_users",
    ),
    "Sequences": ("mask", "causal_mask"),
    "LirePlus": ("signals", "compute_loss"),
    "IndexMapping": ("is_matched", "map_table"),
    "Mask": ("to_dense",),
    "Vocabulary": ("index",),
    **dict.fromkeys(
        (
            "Catalog",
            "CatalogMapping",
            "Corpus",
            "ExportTimes",
            "Pairs",
            "Ranking",
            "TableRows",
        ),
        (),
    ),
}


def render_pages() -> dict[str, str]:
    """Returns the text of each generated page, by file name."""
    pages = {
        "api.md": render_api_page(),
        "config.md": render_config_page(),
        "commands.md": render_commands_page(),
    }
    return {name: "\n\n".join(filter(None, blocks)) + "\n" for name, blocks in pages.items()}


def render_api_page() -> Iterator[str]:
    yield f"# API reference\n\n{NOTICE}"
    exported = []
    for module in map(importlib.import_module, API_MODULES):
        yield f"## `{module.__name__}`"
        yield render_docstring(inspect.getdoc(module))
        defined_names = [
            name
            for name, value in vars(module).items()
            if inspect.getmodule(value) is module and name[0] != "_"
        ]
        for name in getattr(module, "__all__", defined_names):
            exported.append(getattr(module, name))
            yield from render_definition(name, exported[-1])
    yield "## Type aliases"
    yield render_code(sorted(map(render_alias, find_aliases(exported))))


def find_aliases(exported: list[typing.Any]) -> set[typing.TypeAliasType]:
    """Returns the aliases in the signatures of `exported`. Every class in them must be exported."""
    aliases, pending, missing_names = set(), list(exported), set()
    while pending:
        for referenced in find_referenced_types(pending.pop()):
            if isinstance(referenced, typing.TypeAliasType):
                pending += {referenced} - aliases
                aliases.add(referenced)
            elif referenced not in exported:
                missing_names.add(referenced.__name__)
    assert not missing_names, f"public signatures have types that are not exported: {sorted(missing_names)}"
    return aliases


def find_referenced_types(value: typing.Any) -> Iterator[typing.Any]:
    """Yields the package's classes and aliases in the annotations that the reference shows for `value`."""
    if isinstance(value, typing.TypeAliasType):
        annotations = [(value, parse_alias(value).value)]
    elif getattr(value, "__module__", "") == request.__name__:
        annotations = [(value, ast.parse(field.type)) for field in dataclasses.fields(value)]
    else:
        annotations = [
            (owner, annotation)
            for owner, member in list_members(value)
            for node in ([member.args, member] if isinstance(member, ast.FunctionDef) else [member])
            for annotation in list_annotations(node)
        ]
    for owner, annotation in annotations:
        namespace = vars(importlib.import_module(owner.__module__))
        for node in ast.walk(annotation):
            referenced = namespace.get(node.id) if isinstance(node, ast.Name) else None
            if isinstance(node, ast.Attribute):
                referenced = getattr(namespace.get(ast.unparse(node.value)), node.attr, None)
            if getattr(referenced, "__module__", "").startswith("listrec_jax"):
                yield referenced


def list_annotations(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.arguments):
        return [
            child.annotation for child in ast.walk(node) if isinstance(child, ast.arg) and child.annotation
        ]
    return [node.returns if isinstance(node, ast.FunctionDef) else node.annotation]


def list_members(value: typing.Any) -> list[tuple[typing.Any, ast.FunctionDef | ast.AnnAssign]]:
    """Returns (owner, node) for a function, or for a class's public fields and documented methods."""
    if not inspect.isclass(value):
        return [(value, parse_definition(value))]
    bases = [base for base in value.__bases__ if base.__module__.startswith("listrec_jax.serving")]
    return [
        (owner, member)
        for owner in (*bases, value)
        for member in parse_definition(owner).body
        if (isinstance(member, ast.AnnAssign) and owner is value and member.target.id[0] != "_")
        or (
            isinstance(member, ast.FunctionDef)
            and is_public(value, member.name)
            and ast.get_docstring(member)
        )
    ]


def is_public(owner: type, name: str) -> bool:
    if owner.__name__ in PUBLIC_METHODS:
        return name in PUBLIC_METHODS[owner.__name__]
    return name == "__call__" or name[0] != "_"


def parse_definition(value: typing.Any) -> ast.stmt:
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def parse_alias(alias: typing.TypeAliasType) -> ast.TypeAlias:
    statements = ast.parse(inspect.getsource(importlib.import_module(alias.__module__))).body
    return next(
        node for node in statements if isinstance(node, ast.TypeAlias) and node.name.id == alias.__name__
    )


def render_alias(alias: typing.TypeAliasType) -> str:
    return ast.unparse(parse_alias(alias)).removeprefix("type ")


def render_definition(name: str, value: typing.Any) -> Iterator[str]:
    """Renders a function or class from its source, whose annotations read the same on every Python."""
    yield f"### `{name}`"
    node = parse_definition(value)
    if isinstance(node, ast.FunctionDef):
        yield render_signature(node)
        yield render_docstring(ast.get_docstring(node))
        return
    assert isinstance(node, ast.ClassDef), f"{name} is neither a function nor a class"
    yield render_docstring(ast.get_docstring(node))
    if value.__module__ == request.__name__:  # The methods list the fields.
        return
    source_lines = inspect.getsource(value).splitlines()
    members = [member for _, member in list_members(value)]
    fields = [member for member in members if isinstance(member, ast.AnnAssign)]
    if field_lines := [
        line.strip() for field in fields for line in source_lines[field.lineno - 1 : field.end_lineno]
    ]:
        yield render_code(field_lines)
    for member in members:
        if isinstance(member, ast.FunctionDef):
            yield f"#### `{name}.{member.name}`"
            method = inspect.getattr_static(value, member.name)
            if hasattr(method, "__signature__"):  # It takes the fields of a request.
                parameters = str(method.__signature__.replace(return_annotation=None)).replace("'", "")
                expanded = ast.parse(f"def {member.name}{parameters}: ...").body[0]
                expanded.returns = member.returns
                yield render_signature(expanded)
                yield render_docstring(method.__doc__)
            else:
                yield render_signature(member)
                yield render_docstring(ast.get_docstring(member))


def render_signature(node: ast.FunctionDef) -> str:
    return_type = ast.unparse(node.returns) if node.returns else "None"
    if any(ast.unparse(decorator).endswith("property") for decorator in node.decorator_list):
        return render_code([f"{node.name}: {return_type}"])
    parameters = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args)).replace("=", " = ")
    signature = f"{node.name}({parameters}) -> {return_type}"
    if len(signature) <= MAX_SIGNATURE_LENGTH:
        return render_code([signature])
    parameter_lines = [f"    {parameter}," for parameter in re.split(r", (?=\*|\w+:)", parameters)]
    return render_code([f"{node.name}(", *parameter_lines, f") -> {return_type}"])


def render_code(lines: list[str]) -> str:
    return "\n".join(["```text", *lines, "```"])


def render_docstring(docstring: str | None) -> str:
    """Converts a Google-style docstring to Markdown. An indented formula is already a code block."""
    blocks = []
    for paragraph in (docstring or "").split("\n\n"):
        heading, _, body = paragraph.partition("\n")
        body = textwrap.dedent(body)
        if paragraph.startswith(">>>"):
            blocks.append(render_code(paragraph.splitlines()))
        elif heading in ("Args:", "Attributes:", "Raises:"):
            blocks += [heading, re.sub(r"(?m)^(\S+):", r"- `\1`:", body)]
        elif heading == "Returns:":
            blocks.append(f"{heading} {body}")
        else:
            blocks.append(paragraph)
    return "\n\n".join(blocks)


def render_config_page() -> Iterator[str]:
    yield f"# Config keys\n\n{NOTICE}"
    yield (
        'Set a key with `--config.KEY=VALUE`, or with `settings={"KEY": value}` in Python. '
        "Bounds are inclusive. The defaults that a built-in config changes are listed under its model."
    )
    yield "## All configs"
    for section_class in CONFIG_SECTIONS:
        yield f"### {section_class.key_prefix.removesuffix('.') or 'Top level'}"
        yield render_docstring(section_class.__doc__)
        yield render_section(section_class)

    yield "## Models"
    yield "## Blends"
    yield (
        "`auto` and the result of `listrec.blend` have these keys. Those of a member are under "
        "`model.members.LABEL.model` and `model.members.LABEL.train`."
    )
    yield render_section(BlendConfig)
    configs = {name: load_config(name) for name in list_config_names()}
    for model_class in BUILT_IN_MODELS:
        yield f"### `{model_class.name}`"
        section_classes = list(CONFIG_SECTIONS)
        if issubclass(model_class, ConfiguredModel):
            yield render_section(model_class.config_class)
            section_classes.append(model_class.config_class)
        else:
            assert len(dataclasses.fields(model_class)) == 1, f"{model_class.name} needs a config_class"
            yield "It has no hyperparameters."
        yield render_search_space(model_class.search_space)
        yield "\n".join(
            f"- Config `{name}`: {render_changes(config, section_classes)}"
            for name, config in configs.items()
            if config.model.get("name") == model_class.name
        )


def render_search_space(space: SearchSpace) -> str:
    parts = [f"`{name}` in {', '.join(map(str, values))}" for name, values in space.grid.items()]
    parts += [f"`{name}` from {low:g} to {high:g}" for name, (low, high) in space.ranges.items()]
    return f"`trials` searches {'; '.join(parts)}." if parts else ""


def render_commands_page() -> Iterator[str]:
    yield f"# Commands\n\n{NOTICE}"
    yield (
        "Each command has a [Python function](api.md) of the same name; `recommend` is a method. "
        "Results go to standard output, and logs to standard error. `python launch.py` takes the flags of "
        "`train`. [Production](operations.md#exit-status-and-cache) lists the exit statuses."
    )
    for command in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        command.add_flags(parser)
        yield f"## `{command.name}`\n\n{command.summary[0].upper()}{command.summary[1:]}."
        yield render_code([f"listrec {command.name} {command.example}"])
        rows = ["| flag | |", "|---|---|"]
        for action in parser._actions:
            description = (action.help or "the same, from a file") % vars(action)
            rows.append(f"| `{action.option_strings[0]}` | {description} |")
        if command.takes_settings:
            rows.append("| `--config.KEY` | a [setting](config.md) |")
        yield "\n".join(rows)


def render_section(section_class: type[ConfigSection]) -> str:
    """Returns the table of a section. A field without a `Setting` raises `KeyError`."""
    hints, settings = typing.get_type_hints(section_class), section_class.get_settings()
    rows = ["| key | type | default | valid values | description |", "|---|---|---|---|---|"]
    for name, default in dataclasses.asdict(section_class()).items():
        type_name = render_type(hints[name])
        cells = (
            f"`{section_class.key_prefix}{name}`",
            type_name,
            f"`{default!r}`",
            render_valid_values(settings[name], type_name),
            settings[name].description,
        )
        rows.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(rows)


def render_type(hint: typing.Any) -> str:
    return hint.__name__ if type(hint) is type else str(hint).replace("typing.", "").replace(" | ", " or ")


def render_valid_values(setting: Setting, type_name: str) -> str:
    if setting.choices:
        return ", ".join(f"`{choice}`" for choice in setting.choices)
    if not re.search(r"\b(int|float)\b", type_name):
        return ""
    return (
        f"≥ {setting.minimum:,.10g}"
        if setting.maximum == MAX_INDEX
        else f"{setting.minimum:,.10g} to {setting.maximum:,.10g}"
    )


def render_changes(config: Mapping[str, typing.Any], section_classes: list[type[ConfigSection]]) -> str:
    """Returns the settings in which `config` differs from the defaults, other than its label."""
    changes = [
        f"`{key}={config[key]!r}`"
        for section_class in section_classes
        for name, default in dataclasses.asdict(section_class()).items()
        if (key := section_class.key_prefix + name) not in ("label", "data.names") and config[key] != default
    ]
    return ", ".join(changes) or "the defaults"


if __name__ == "__main__":
    for filename, text in render_pages().items():
        (Path(__file__).parent / "reference" / filename).write_text(text, "utf-8")
