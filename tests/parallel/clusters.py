"""Dask clusters for tests."""

import pytest


def loopback_cluster(workers, *, processes=True):
    """A `LocalCluster` that listens only on 127.0.0.1. Without `processes`, its workers are threads of this process."""
    distributed = pytest.importorskip("distributed")
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        processes=processes,
        protocol="tcp://",
        host="127.0.0.1",
        memory_limit=0,
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=100,
    )
