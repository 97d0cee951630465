"""Every test here needs a real GPU, and skips without one, except under `make test-gpu`."""

import os
import subprocess

import pytest


@pytest.fixture(scope="session", autouse=True)
def real_gpu() -> None:
    give_up = pytest.fail if os.environ.get("COSCHED_REQUIRE_GPU") else pytest.skip
    # Asking nvidia-smi, and not the code under test, keeps a broken discovery from skipping.
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    except FileNotFoundError:
        give_up("needs an NVIDIA GPU: nvidia-smi is not installed")
    if "(UUID: GPU-" not in listing.stdout:
        answer = (listing.stdout + listing.stderr).strip()
        give_up(f"needs an NVIDIA GPU: nvidia-smi says {answer!r}")
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        give_up("needs an NVIDIA GPU: CUDA_VISIBLE_DEVICES hides them all")
