"""The HTML report and the formats of result tables."""

import html
import re

import numpy as np
import pandas as pd
import pytest
import support

import listrec_jax as listrec
from listrec_jax.models.popularity import Glb
from listrec_jax.reporting import latex


def test_demo_config_shows_no_users_when_reused_on_real_data(tmp_path):
    settings = {f"data.generated.{key}": value for key, value in support.SMALL.items()}
    listrec.train("glb", workdir=tmp_path / "demo", settings=settings)
    assert "Sample users" in (tmp_path / "demo" / "report.html").read_text("utf-8")
    listrec.train(tmp_path / "demo" / "config.json", support.CASES / "bookclub", workdir=tmp_path / "real")
    assert "Sample users" not in (tmp_path / "real" / "report.html").read_text("utf-8")


def test_report_plots_the_histograms_of_a_model(tmp_path, monkeypatch):
    histograms = {"Browsing depths": np.array([5, 10, 40]), "Empty values": np.zeros(0)}
    monkeypatch.setattr(Glb, "get_report_histograms", lambda *_: histograms, raising=False)
    support.train_run("glb", support.CASES / "bookclub", tmp_path, report__enabled=True)
    assert "Browsing depths" in (tmp_path / "report.html").read_text("utf-8")
    assert (tmp_path / "figures" / "depths.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("name", "relation"),
    [("ease", "is better than"), ("glb", "is not significantly different from"), ("lme", "is worse than")],
)
def test_report_opens_with_the_comparison_to_popularity(tmp_path, name, relation):
    for table_name, table in support.make_small_tables().items():
        table.to_csv(tmp_path / f"{table_name}.csv", index=False)
    metrics = support.train_run(name, tmp_path, tmp_path / ".run", report__enabled=True).metrics
    header, body = (tmp_path / ".run" / "report.html").read_text("utf-8").split("</header>")
    values = (means["test"]["ndcg@20"] for means in (metrics, metrics["popularity"]))
    assert f"<h1>{name} {relation} popularity</h1>" in header
    assert "NDCG@20 is {:.4f}, against {:.4f}".format(*values) in header
    assert f"{tmp_path.name}: 300 users" in header and str(tmp_path.parent) not in header
    assert metrics["split"] in html.unescape(header) and re.search(r"\d{4}-\d\d-\d\d \d\d:\d\d UTC", header)
    assert "<details>\n<summary><h2>Settings" in body


def test_latex_table_marks_the_best_and_significance():
    table = pd.DataFrame({"model": ["[a_b] & β", "c"], "rmse": [0.9, 0.8], "rmse sd": [0.01, np.nan]})
    table = table.assign(**{"hit_rate@5": [0.5, np.nan], "hit_rate@5 sd": np.nan})
    differences = pd.DataFrame({"model": ["[a_b] & β"], "baseline": "c", "metric": "rmse", "p": 0.03})
    lines = latex.format_latex_table(table, ["rmse", "hit_rate@5"], differences, ["two\nlines"]).splitlines()
    assert lines[1] == "% two lines"
    assert lines[3:9] == [
        r"\toprule",
        r"Model & RMSE & Hit rate@5 \\",
        r"\midrule",
        r"{[}a\_b] \& $\beta$ & 0.9000$^{*}_{\pm .0100}$ & \textbf{0.5000} \\",
        r"c & \textbf{0.8000} & -- \\",
        r"\bottomrule",
    ]
