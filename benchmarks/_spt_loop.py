"""Run in SPT's own environment: `_spt_loop.py CHECKOUT CONFIG CLOUD...` prints its seconds per batch."""

import sys
import time


def main(checkout: str, config: str, *paths: str) -> None:
    sys.path.insert(0, checkout)
    from omegaconf import OmegaConf
    from src.data import NAG, NAGBatch
    from src.transforms import instantiate_transforms

    chain = instantiate_transforms(OmegaConf.load(config).datamodule.on_device_train_transform)
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < 3:
        start = time.perf_counter()
        chain(NAGBatch.from_nag_list([NAG.load(path) for path in paths]))
        times.append(time.perf_counter() - start)
    print(sum(times[1:]) / len(times[1:]))  # the first one compiles


if __name__ == "__main__":
    main(*sys.argv[1:])
