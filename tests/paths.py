"""Where the tests find their data."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SAMPLE = ROOT / "sample_data"
SYNTHETIC = ROOT / "tests" / "data" / "synthetic"
REFERENCE = ROOT.parent / "shared" / "reference"

needs_reference = pytest.mark.skipif(not REFERENCE.is_dir(), reason="needs ../shared/reference")
