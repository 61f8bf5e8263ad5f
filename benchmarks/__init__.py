"""Speed and quality against a baseline. Run each as `python -m benchmarks.NAME`."""
