"""Run a whole chain on one batch's real tensors."""

import re
from dataclasses import dataclass

import torch

from lidaraudit.chain.params import Params
from lidaraudit.chain.trace import Trace, selecting_steps
from lidaraudit.chain.values import colour, geometry, graph, instances, keys, noise, quantize  # noqa: F401
from lidaraudit.chain.values.batch import STEPS, RealBatch, StepError
from lidaraudit.chain.values.inspection import Damage, Inspector
from lidaraudit.errors import device_fault, is_out_of_memory
from lidaraudit.results.replay import Failure

BATCHING = "batching"
_TENSOR_ERRORS = (RuntimeError, IndexError, TypeError, ValueError, AttributeError)


@dataclass(frozen=True)
class Breakage:
    failure: Failure
    culprits: tuple[int, ...] = ()
    """The places in the batch of the clouds to blame, where that can be told."""
    missing_at: int | None = None
    """The step that did not find `failure.key`."""


def run_chain(batch: RealBatch, trace: Trace) -> Breakage | None:
    """`batch` has the nodes that the chain ends with, their stored values, and every stored edge between them.

    A value step gives a node the same result before a selection as after it, so all of them run on those nodes.
    """
    breakage = _run_steps(batch, trace)
    if batch.device.type == "cuda":
        torch.cuda.synchronize(batch.device)  # a kernel's fault is raised only when something waits for it
    return breakage


def _run_steps(batch: RealBatch, trace: Trace) -> Breakage | None:
    chain, selecting = trace.chain, selecting_steps(trace.chain)
    try:
        for level in batch.levels:
            graph.refuse_edge_keys(batch, level)
    except StepError as error:
        return Breakage(Failure("broken", error.level, "", str(error), BATCHING, error.key))
    if selecting:
        batch.merge_instances()
    inspector = Inspector(batch)
    for at, step in enumerate(chain.steps):
        if step.step is None:
            continue
        batch.begin(at, early=at < selecting)
        try:
            if step.name in STEPS:
                STEPS[step.name](batch, Params(step.step))
            _follow_skeleton(batch, trace, Params(step.step))
        except StepError as error:
            failure = Failure("broken", error.level, step.name, str(error), step.name, error.key)
            return Breakage(failure, missing_at=at if error.missing else None)
        except _TENSOR_ERRORS as error:
            if device_fault(error) or is_out_of_memory(error):
                raise
            where, key = batch.read[-1] if batch.read else (None, "")
            return Breakage(Failure("broken", where, step.name, worded(error), step.name, key))
        if damage := inspector.after_step():
            return _breakage(damage, step.name)
    return _breakage(damage, "") if (damage := inspector.left_over()) else None


def _follow_skeleton(batch: RealBatch, trace: Trace, params: Params) -> None:
    if batch.early and params.step.name == "NodeSize" and params["low"] == 0:
        for level, sizes in trace.sizes_after(batch.step).items():
            batch.levels[level]["node_size"] = sizes[batch.rows[level]]
    for level in trace.thinned_levels(batch.step):
        if (edges := batch.get(level, "edge_index")) is not None:
            batch.keep_edges(level, trace.edges_after(batch.step, level, batch.rows[level][edges]))


def worded(error: Exception) -> str:
    """Without node and edge counts, so that batches that fail alike have one cause."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: " + re.sub(r"\b\d{2,}\b", "n", first_line).rstrip(".")


def _breakage(damage: Damage, step: str) -> Breakage:
    raised_in = "a later step, or the model" if damage.exception else ""
    return Breakage(Failure("broken", damage.level, step, damage.exception, raised_in, damage.key), damage.culprits)
