"""Run in SPT's own environment: `_spt_preprocess.py CHECKOUT CONFIG TILE...` prints its seconds for the tiles."""

import os
import sys
import time


def main(checkout: str, config: str, *paths: str) -> None:
    sys.path.insert(0, checkout)
    import laspy
    import numpy as np
    import torch
    from omegaconf import OmegaConf
    from src.data import Data
    from src.transforms import instantiate_transforms

    datamodule = OmegaConf.load(config).datamodule
    steps = instantiate_transforms(datamodule.pre_transform)
    for timed in (paths[-1:], paths):  # the first round compiles
        start, before = time.perf_counter(), sum(os.times()[:2])
        for path in timed:
            tile = laspy.read(path)
            labels = np.array(datamodule.ID2TRAINID)[tile.classification]
            steps(Data(pos=torch.from_numpy(tile.xyz - tile.xyz[0]).float(), y=torch.from_numpy(labels)))
    print(time.perf_counter() - start, sum(os.times()[:2]) - before)


if __name__ == "__main__":
    main(*sys.argv[1:])
