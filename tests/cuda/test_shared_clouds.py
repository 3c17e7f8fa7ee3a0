"""The selection by `is_val` gives the CPU's results on CUDA."""

import pytest

from tests.replay.masked import masked
from tests.replay.support import replayed, stock_chain


@pytest.mark.usefixtures("cuda")
def test_cuda_selects_as_the_cpu_does():
    paths, options = masked(3, "val", "stripes"), {"epochs": 40, "max_cases": 1, "harmless": ["NAGSelectByKey"]}
    on_cpu, on_gpu = (replayed(paths, stock_chain(r=12), device=device, **options) for device in ("cpu", "cuda"))
    assert 0 < on_cpu.failures < 40
    assert (on_gpu.train, on_gpu.cases, on_gpu.full_batches) == (on_cpu.train, on_cpu.cases, on_cpu.full_batches)
