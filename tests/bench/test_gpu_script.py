import json

from psgcnet.bench.gpu_report import format_report, render_docs


def test_rehearsal_runs_every_step_and_fills_every_table(run_python, project_root, tmp_path):
    process = run_python(project_root / "bench/gpu.py", "--rehearse", "--out", tmp_path)
    logs = "\n".join(path.read_text()[-1500:] for path in tmp_path.glob("*.log"))
    assert process.returncode == 0, process.stderr + logs
    results = json.loads((tmp_path / "gpu.json").read_text())
    assert "rehearsal" in results["machine"]["device"]
    assert format_report(results) in process.stdout and "not measured" not in process.stdout

    del results["training vgg19 512"]["ours"]
    assert format_report(results).count("not measured") == 1


def test_docs_tables_match_the_stored_results(project_root):
    assert render_docs() == (project_root / "docs/benchmarks.md").read_text()
