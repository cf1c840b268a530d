import json
from pathlib import Path


def test_the_demo_confirms_examples_and_a_second_call_only_shows_them(cli):
    first = cli("demo", "--output_dir", "shown")
    metrics = json.loads(Path("shown/summary.json").read_text())["metrics"]
    assert metrics["accuracy"] >= 0.85 and metrics["attacks"]["caa_plus"]["success"] >= 0.9
    assert "Results: shown" in first and Path("shown/report.html").exists()
    assert "certgap demo --output_dir shown" in Path("shown/report.html").read_text()
    second = cli("demo", "--output_dir", "shown")
    assert "Training" not in second and second.partition("\nOf 30 ")[2] == first.partition("\nOf 30 ")[2] != ""
