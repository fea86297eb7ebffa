"""Launches the host from a peer test: `import host`."""

import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SAMPLES = ROOT / "tests/fixtures/samples"
BINARY = os.environ.get("MOONSHARD", str(ROOT / "build/moonshard"))


def run(*words, ranks=None, env=None, timeout=600):
    """Runs `moonshard WORDS`, under mpirun if ranks are given. It must exit 0. Returns its stdout."""
    device = os.environ.get("MOONSHARD_TEST_DEVICE", "cpu")
    settings = {"OMPI_MCA_mpi_yield_when_idle": "1", **os.environ, "MOONSHARD_DEVICE": device, **(env or {})}
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", ranks] if ranks else []
    command = [str(word) for word in ["timeout", "--kill-after=5", timeout, *launcher, BINARY, *words]]
    result = subprocess.run(command, env=settings, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert result.returncode == 0, f"exit {result.returncode} from {command}\n{result.stdout}{result.stderr}"
    return result.stdout


def metrics(folder):
    """The records of a run's metrics.jsonl."""
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
