"""A GPU that fails is never a cloud's fault: `auto` gives the CPU's verdict, and `cuda` names the cause."""

from pathlib import Path

import pytest
import torch

from lidaraudit import api
from lidaraudit.skeleton import device as machine
from lidaraudit.spt.transforms.keys import NAGCast
from tests.cli.running import CONFIG
from tests.cuda.jobs import CLOUDS, JOBS, on_cpu, outcome
from tests.cuda.pretend import ASSERTED
from tests.transforms.rig import CAST, cloud, replay, step

ADVICE = "\nCUDA kernel errors might be asynchronously reported at some other API call.\nFor debugging consider ..."
LAUNCH = "CUDA error: unspecified launch failure"
FULL = torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
VALUE_STEP, ENGINE = "spt/transforms/graph.py", "skeleton/engine.py:_failures"
FAULTS = [
    RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"),
    RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"),
    RuntimeError("cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`"),
    RuntimeError("CUDA driver error: unknown error"),
    RuntimeError("CUDA error: out of memory"),
    RuntimeError(ASSERTED + ADVICE),
    getattr(torch, "AcceleratorError", RuntimeError)("CUDA error: uncorrectable ECC error encountered" + ADVICE),
    FULL,
]
UNUSABLE = {
    "full": RuntimeError("CUDA error: out of memory" + ADVICE),
    "exclusive": RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable" + ADVICE),
    "unsupported": RuntimeError("CUDA error: no kernel image is available for execution on the device" + ADVICE),
    "old driver": RuntimeError("The NVIDIA driver on your system is too old (found version 11040)."),
    "unforeseen": OSError("libcublasLt.so.12: cannot open shared object file"),
}


def cause_of(error):
    return str(error).removesuffix(ADVICE).partition(". ")[0].rstrip(".")


def assert_the_cpu_took_over(job, cause):
    expected, found = on_cpu(job), outcome(JOBS[job]("auto"))
    note = found["not_checked"].pop(0)
    assert note.startswith("The GPU could not be used, so the CPU did the job: ") and cause in note
    assert found == expected


def assert_refused(cli, cause, *arguments, command="replay"):
    run = cli(command, *CLOUDS, "--config", CONFIG, "--device", "cuda", "--out", "cases", *arguments)
    assert run.status == 2
    assert run.err.splitlines()[-1] == f"lidaraudit: The device cuda could not be used: {cause}. Use --device cpu."
    assert not list(Path().glob("cases/*"))
    return run


@pytest.mark.parametrize("error", UNUSABLE.values(), ids=UNUSABLE)
def test_a_gpu_that_does_not_work_is_found_before_the_work(gpu, cli, error):
    gpu.fail(error)
    assert_the_cpu_took_over("full", cause_of(error))
    assert assert_refused(cli, cause_of(error), command="gate").err.count("\n") == 1  # no scan has begun


def test_a_gpu_with_little_free_memory(gpu, cli):
    gpu.free = 100 << 20
    assert_the_cpu_took_over("full", "100 MiB free")
    assert_refused(cli, "it has 100 MiB free, and a replay needs 256 MiB")


def test_memory_in_the_cache_of_torch_counts_as_free(gpu, monkeypatch):
    gpu.free = 100 << 20
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 1 << 30)
    assert JOBS["full"]("auto").replay.device == "cuda:0"


@pytest.mark.parametrize(("free", "cause"), [(1 << 10, "the skeletons take"), (1 << 16, "a single batch needs")])
def test_work_that_fits_the_cpu_alone(gpu, monkeypatch, free, cause):
    monkeypatch.setattr(machine, "_LEAST_ON_GPU", 0)
    gpu.free = free
    assert_the_cpu_took_over("full", cause)


@pytest.mark.parametrize("error", FAULTS, ids=cause_of)
def test_a_fault_in_a_value_step(gpu, cli, error):
    gpu.fail(error, VALUE_STEP)
    assert_refused(cli, cause_of(error))


@pytest.mark.parametrize("error", [FAULTS[0], FULL], ids=cause_of)
def test_after_a_fault_in_a_value_step_auto_takes_the_cpu(gpu, error):
    gpu.fail(error, VALUE_STEP)
    assert_the_cpu_took_over("full", cause_of(error))


def test_a_fault_that_only_waiting_for_the_last_step_shows(gpu, monkeypatch):
    def synchronize(device):
        raise RuntimeError(LAUNCH)

    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    assert_the_cpu_took_over("full", LAUNCH)


@pytest.mark.parametrize(
    ("job", "within"),
    [
        ("replay", ENGINE),
        ("replay", "replay/gather.py"),
        ("replay", "replay/sizes.py"),
        ("replay", "replay/cases.py:<lambda>"),
        ("risk", "risk/estimate.py"),
        ("gate", "risk/estimate.py"),
        ("fix", "risk/estimate.py"),
        ("reproduce", "spt/transforms/"),
    ],
)
def test_a_fault_midway_ends_all_use_of_the_gpu(gpu, job, within):
    gpu.fail(RuntimeError(LAUNCH), within, lasting=True)
    assert_the_cpu_took_over(job, LAUNCH)


@pytest.mark.parametrize(
    ("job", "within"),
    [("replay", ENGINE), ("gate", "risk/estimate.py"), ("risk", "repair/remedies.py"), ("fix", "repair/search.py")],
)
def test_a_gpu_that_fills_up_is_not_passed_over(gpu, job, within):
    gpu.fail(FULL, within)
    with pytest.raises(api.AuditError, match=r"cuda could not be used: .*(no room|out of memory).* --device cpu"):
        JOBS[job]("cuda")
    assert not Path("out").exists()


def test_a_bad_index_gets_the_verdict_of_the_cpu(gpu, monkeypatch):
    """The stored indices that we know of are checked on the CPU first, so this step stands in for another."""

    def misread(transform, batch):
        batch.get(2, "pos").index_select(0, batch.get(0, "super_index"))

    monkeypatch.setattr(NAGCast, "apply", misread)
    paths, chain = [cloud("sliver")], [CAST]
    expected, found = (outcome(replay(paths, chain, 1, device=name)) for name in ("cpu", "auto"))
    assert ASSERTED in found["not_checked"].pop(0)
    assert found == expected and expected["replay"]["causes"]


def test_a_crash_of_the_cloud_on_a_sound_gpu_is_still_reported(gpu):
    audit = replay([cloud("sliver")], [CAST, step("NAGDropoutColumns", key="y", to_mean=True)], 1, device="cuda")
    assert audit.status == 1 and audit.replay.causes[0].failure.exception.startswith("RuntimeError")


def test_what_needs_no_gpu_leaves_it_alone(gpu):
    audits = [JOBS["full"]("cpu"), api.gate(CLOUDS, config=CONFIG, scan_only=True), api.scan(CLOUDS)]
    assert not any(audit.error for audit in audits)
    assert gpu.operations == 0
