"""A stand-in for SPT's datamodule."""

import pytorch_lightning as pl
from torch.utils.data import DataLoader

from src.datasets.survey import MiniSurvey, Survey


class SurveyModule(pl.LightningDataModule):
    def __init__(self, data_dir, dataloader, trainval, val_on_test, mini=False, prepare_only_test=False, **kwargs):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.kwargs, self.dataset_class = kwargs, MiniSurvey if mini else Survey

    def setup(self, stage=None):
        own = self.hparams
        self.test_dataset = self.dataset_class(own.data_dir, "test", **self.kwargs)
        if not own.prepare_only_test:
            self.train_dataset = self.dataset_class(
                own.data_dir, "trainval" if own.trainval else "train", **self.kwargs
            )
            self.val_dataset = self.dataset_class(own.data_dir, "test" if own.val_on_test else "val", **self.kwargs)

    def train_dataloader(self):
        return DataLoader(self.train_dataset, self.hparams.dataloader.batch_size, shuffle=True)
