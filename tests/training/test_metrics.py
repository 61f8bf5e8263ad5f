from evaluation.metrics_file import read_metrics
from training.metrics import MetricsLog


def test_metrics_log_drops_steps_after_resume_point(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(b'{"step": 1}\n{"step": 2}\n{"step": 3}\n{"st')
    MetricsLog(path, 2).append({"step": 3, "loss": float("nan")})
    assert list(read_metrics(path)) == [{"step": 1}, {"step": 2}, {"step": 3, "loss": None}]
