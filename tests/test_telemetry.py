"""ONNX Runtime's telemetry. The child processes get a minimal environment, because `CI=true` also disables it."""

import shutil
import subprocess
import sys

import pytest

DETECT = """
import numpy, facewarp
facewarp.locate_all(numpy.zeros((64, 64), numpy.uint8))
"""
FORK = """
import os, sys
if (pid := os.fork()) == 0:
    sys.exit()
os.waitpid(pid, 0)
"""
UNSHARE = ["unshare", "--map-root-user", "--net"]


@pytest.fixture
def run_isolated(tmp_path):
    """Return a function that runs Python code in an empty network namespace, and lists the files that it left."""
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("needs a network namespace")

    def run_code(code):
        environment = {"HOME": str(tmp_path), "PYTHONPATH": ":".join(sys.path)}
        subprocess.run([*UNSHARE, sys.executable, "-c", code], env=environment, check=True, timeout=120)
        return [path for path in tmp_path.rglob("*") if path.is_file()]

    return run_code


def test_detection_stores_no_device_id(run_isolated):
    assert run_isolated(DETECT) == []


def test_import_disables_telemetry_of_later_onnxruntime_import(run_isolated):
    assert run_isolated("import facewarp, onnxruntime" + DETECT) == []


def test_forked_child_exits_after_detection(run_isolated):
    assert run_isolated(DETECT + FORK) == []


def test_earlier_onnxruntime_import_stores_device_id(run_isolated):
    """The documented limit, and the control for the tests above."""
    assert run_isolated("import onnxruntime" + DETECT) != []
