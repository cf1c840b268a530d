from pathlib import Path

import pytest

from certgap.errors import InputError
from certgap.evaluation.records import Record
from certgap.reporting import load_run
from certgap.reporting.certification_log import format_log, read_log

LOG = (
    "idx\tlabel\tpredict\tradius\tcorrect\ttime\n"
    "0\t7\t7\t1.91\t1\t0:01:01.5\n"
    "50\t2\t3\t0.5\t0\t0.25\n"
    "100\t4\t-1\t0.0\t0\t0.25\n"
    "1500\t1\t1\t0.646\t1\t0.25\n"
)
SAVED = {
    "crlf": LOG.replace("\n", "\r\n").encode(),
    "utf-16": LOG.encode("utf-16"),
    "bom and commas": LOG.replace("\t", ",").encode("utf-8-sig"),
    "decimal commas": LOG.replace("\t", ";").replace(".", ",").replace("1500", "1.500").encode(),
    "upper case": LOG.upper().encode(),
    "title and empty rows": ("Résultats\t\t\n\n" + LOG.replace("\n", "\n\t\t\t\n")).encode("cp1252"),
    "extra column": LOG.replace("\n", "\tnote\n").encode(),
}


@pytest.mark.parametrize("saved", SAVED)
def test_a_log_reads_the_same_however_it_was_saved(saved):
    Path("log.tsv").write_bytes(SAVED[saved])
    run = load_run("log.tsv")
    assert [(r.index, r.prediction, r.radius) for r in run.records] == [
        (0, 7, 1.91),
        (50, 3, 0.5),
        (100, None, 0),
        (1500, 1, 0.646),
    ]
    assert run.metrics["acr"] == pytest.approx((1.91 + 0.646) / 4) and run.records[0].seconds == 61.5


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("1.91", "1,910", "line 2: radius '1,910' is ambiguous"),
        ("1.91", "", "line 2: radius is ''"),
        ("1.91", "nan", "line 2: radius"),
        ("1500", "50", "image 50 is listed twice"),
        ("0.5\t0", "0.5\t1", "correct is 1"),
        ("radius", "r", "no header row"),
        ("time", "radius", "two columns"),
        ("1\t1\t0.646\t1\t0.25\n", "1", "line 5"),
    ],
)
def test_an_ambiguous_log_is_refused(old, new, cause):
    Path("log.tsv").write_text(LOG.replace(old, new))
    with pytest.raises(InputError, match=cause):
        load_run("log.tsv")


def test_a_written_log_reads_back():
    records = [Record(3, 1, 1, 0.123456789, seconds=2.0), Record(9, 0, None, 0.0)]
    Path("log.tsv").write_text(format_log(records))
    assert read_log(Path("log.tsv")) == (records, "L2") and "norm" not in Path("log.tsv").read_text()


@pytest.mark.parametrize("norm", ["L∞", "L1", "L1.5"])
def test_a_log_keeps_any_other_norm(norm):
    text = format_log([Record(3, 1, 1, 0.1), Record(4, 1, 1, 0.2)], norm)
    Path("log.tsv").write_text(text, "ascii")
    assert load_run("log.tsv").norm == norm
    Path("log.tsv").write_text(text.replace("\tL", "\tL3", 1))
    with pytest.raises(InputError, match="one norm in every row"):
        load_run("log.tsv")
