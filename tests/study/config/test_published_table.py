"""Parsing of `report.published` files, including those that spreadsheets export."""

import re

import pytest

from tests.studies import report_without_figures, run_without_ray, write_study
from tests.synthetic import build_fake_run_function
from trainables.errors import InputError

HEADER = "row,column,metric,value\n"
STUDY_CONTENT = {
    "setting": ...,
    "seeds": 1,
    "grid": {"setting": ["closed", "open"]},
    "report": {"published": "paper.csv"},
}


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("published")
    (directory / "paper.csv").write_text(HEADER)
    run_without_ray(write_study(directory, **STUDY_CONTENT), directory / "out", execute=build_fake_run_function())
    return directory


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (HEADER + 'Paper,Open,h_score,"22,7"\n', "utf-8"),
        (HEADER + "Paper, open ,H-score,22.7%\npaper,OPEN,h_score,22.7\n", "utf-8-sig"),
        ("Row\tColumn\tMetric\tValue\r\nPaper\topen\th_score\t22,7\r\n", "utf-16"),
        ("sep=;\r\nRésultats, table 2;;;\r\nrow;column;metric;value\r\nPaper;open;h_score;22,7\r\n;;;\r\n", "cp1252"),
    ],
)
def test_encodings_delimiters_and_spellings_produce_same_row(text, encoding, project_directory):
    (project_directory / "paper.csv").write_bytes(text.encode(encoding))
    table = report_without_figures(project_directory / "out").tables["table_score"]
    assert table.text.iloc[1:].to_numpy().tolist() == [["Paper (published)", "", "22.7", ""]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "Paper,open,h_score,22,7\n", "line 2: the row has more fields than the header"),
        ("row,column,metric,value,\nPaper,open,h_score,22,7\n", "line 2: the row has more fields than the header"),
        (HEADER + "A,open,h_score,1,2\nB,open,h_score,n/a\nC,open,hscroe,3\n", "3 lines are invalid"),
        (
            HEADER + "Paper,open,h_score,22\nPaper,Open,h_score,23\n",
            "line 3: Paper, open, h_score is 23, but 22 on line 2",
        ),
        (HEADER + "Paper,opne,h_score,22\n", "line 2: the study has no column opne; did you mean open?"),
        (HEADER + "A,open,h_score,0.227\nB,open,h_score,0.5\n", "write percentages"),
    ],
)
def test_invalid_file_is_rejected_before_training(text, message, tmp_path):
    (tmp_path / "paper.csv").write_text(text)
    with pytest.raises(InputError, match=f"paper.csv: .*{re.escape(message)}"):
        run_without_ray(write_study(tmp_path, **STUDY_CONTENT), tmp_path / "out", execute=build_fake_run_function())
    assert not list(tmp_path.rglob("result.json"))


def test_unmatched_column_produces_caution(project_directory):
    (project_directory / "paper.csv").write_text(HEADER + "Paper,open_partial,h_score,22\n")
    (caution,) = report_without_figures(project_directory / "out").cautions
    assert "not shown (line 2): the study has no column open_partial" in caution
