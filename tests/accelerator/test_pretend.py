"""The pretend accelerator cannot be unregistered, so its checks run in a process of their own."""

import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils import backend_registration

from mfgeom.models.info import is_legacy


@pytest.mark.skipif(is_legacy(), reason="TransformerLens 3.9 takes no device map")
@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"), reason="this PyTorch is too old"
)
def test_every_feature_runs_on_a_pretend_accelerator():
    checks = Path(__file__).with_name("pretend_checks.py")
    command = [sys.executable, "-m", "pytest", "-n0", "-q", "--tb=short", "-p", "no:cacheprovider", str(checks)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
