"""Run from the checkout as `python -m src.train OVERRIDES`."""

import hydra
import pytorch_lightning as pl

from src.toy import Model


@hydra.main(version_base="1.2", config_path="../configs", config_name="train.yaml")
def main(config):
    pl.seed_everything(1)
    callbacks = [hydra.utils.instantiate(callback) for callback in config.callbacks.values()]
    logger = pl.loggers.CSVLogger(config.trainer.default_root_dir, name="", version="")
    trainer = pl.Trainer(**config.trainer, callbacks=callbacks, logger=logger)
    trainer.fit(Model(), datamodule=hydra.utils.instantiate(config.datamodule))


if __name__ == "__main__":
    main()
