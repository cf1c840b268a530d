"""Tables, figures and the HTML report. They read records, and run no model."""

from certgap.reporting.console import console_summary
from certgap.reporting.export import export
from certgap.reporting.page import write_report
from certgap.reporting.runs import Run, load_run

__all__ = ["Run", "console_summary", "export", "load_run", "write_report"]
