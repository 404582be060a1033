"""Formats a comparison as a booktabs table."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

import pandas as pd

from listrec_jax.evaluation.metric_registry import format_metric_name, get_base_name, is_lower_better
from listrec_jax.reporting.tables import MIN_SHOWN_DEVIATION, PUBLISHED_SUFFIX, format_number

SIGNIFICANCE_MARKS = {0.01: "**", 0.05: "*"}
_SPECIAL_CHARACTERS = {character: rf"\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After a line break or a rule, LaTeX would read `[`, `(` or `*` as part of that command.
    "(": "{(}",
    "*": "{*}",
}


def escape_latex(text: str) -> str:
    r"""Returns `text` on one line, for LaTeX to print as it is. A lowercase Greek letter becomes its symbol.

    >>> print(escape_latex("a_b & β"))
    a\_b \& $\beta$
    """

    def escape_character(character: str) -> str:
        if greek := re.fullmatch(r"GREEK SMALL LETTER (\w+)", unicodedata.name(character, "")):
            name = greek[1].lower()
            return {"lamda": r"$\lambda$", "omicron": "$o$"}.get(name, rf"$\{name}$")
        return _SPECIAL_CHARACTERS.get(character, character)

    return "".join(map(escape_character, " ".join(text.split())))


def format_latex_table(
    table: pd.DataFrame, metric_names: Sequence[str], differences: pd.DataFrame, comments: Sequence[str]
) -> str:
    """Returns a `tabular` with a column for each metric, and a legend in its last rows.

    Args:
        table: `Comparison.table`.
        differences: `Comparison.differences`, from which the significance marks come.
        comments: lines that LaTeX does not print.
    """
    p_values = differences.set_index(["metric", "model"])["p"].to_dict()
    columns = {"Model": list(map(escape_latex, table["model"]))}
    for name in metric_names:
        title = escape_latex(format_metric_name(name))
        columns[title] = _format_metric_cells(table, name, p_values)
        if name + PUBLISHED_SUFFIX in table:
            columns[rf"{title}$^\ddagger$"] = [
                _format_mean(value) for value in table[name + PUBLISHED_SUFFIX]
            ]

    has_deviations = any(r"\pm" in cell for cells in columns.values() for cell in cells)
    legend = ["Bold: the best." + has_deviations * r" $\pm$: standard deviation over seeds."]
    if len(differences):
        baseline = escape_latex(differences["baseline"].iloc[0])
        legend.append(rf"$^{{*}}p<0.05$, $^{{**}}p<0.01$ against {baseline}")
        legend.append("(paired $t$-test, Holm's correction).")
    if any(name + PUBLISHED_SUFFIX in table for name in metric_names):
        legend.append(r"$^\ddagger$ Published, on its source's own data.")
    lines = [
        r"% Needs \usepackage{booktabs}.",
        *(f"% {' '.join(comment.split())}" for comment in comments),
        rf"\begin{{tabular}}{{@{{}}l*{{{len(columns) - 1}}}{{@{{\hspace{{0.6em}}}}l}}@{{}}}}",
        r"\toprule",
        " & ".join(columns) + r" \\",
        r"\midrule",
        *(" & ".join(cells) + r" \\" for cells in zip(*columns.values(), strict=True)),
        r"\bottomrule",
        *(rf"\multicolumn{{{len(columns)}}}{{@{{}}l@{{}}}}{{\footnotesize {line}}} \\" for line in legend),
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _format_mean(value: float) -> str:
    return "--" if pd.isna(value) else format_number(value).replace("-", "$-$")


def _format_metric_cells(
    table: pd.DataFrame, name: str, p_values: Mapping[tuple[str, str], float]
) -> list[str]:
    best_text = _format_mean(table[name].min() if is_lower_better(name) else table[name].max())
    has_best = get_base_name(name) != "mean_popularity"
    cells = []
    for label, mean, deviation in zip(table["model"], table[name], table[f"{name} sd"], strict=True):
        text = _format_mean(mean)
        p_value = p_values.get((name, label), 1)
        mark = next((mark for level, mark in SIGNIFICANCE_MARKS.items() if p_value < level), "")
        scripts = f"^{{{mark}}}" if mark else ""
        if deviation >= MIN_SHOWN_DEVIATION:
            scripts += rf"_{{\pm {format_number(deviation, like=mean).removeprefix('0')}}}"
        is_best = has_best and text == best_text and pd.notna(mean)
        cells.append((rf"\textbf{{{text}}}" if is_best else text) + (f"${scripts}$" if scripts else ""))
    return cells
