"""Run a script on the fake CUDA device.

python tests/fake_cuda '{"memory_gib": 4}' stats.json train.py --preset tiny --steps 3
"""

import json
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[2])  # until the script's directory replaces it

from tests.fake_cuda import FakeDeviceSpec, patch_cuda
from tests.fork_server import run_as_python

spec_json, stats_path, *command = sys.argv[1:]
with patch_cuda(FakeDeviceSpec(**json.loads(spec_json))) as stats:
    try:
        run_as_python(command)
    finally:
        Path(stats_path).write_text(json.dumps(vars(stats)), encoding="utf-8")
