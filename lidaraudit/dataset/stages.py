"""The clouds that SPT runs each of its three chains on."""

from lidaraudit.config.training import WHOLE_CONFIG, TrainingConfig
from lidaraudit.dataset.files import SPLITS, DataFile, Dataset
from lidaraudit.errors import AuditError


def stage_clouds(dataset: Dataset, config: TrainingConfig) -> dict[str, tuple[DataFile, ...]]:
    """The clouds of "train", "val" and "test". Raises when a training epoch cannot be known, or would be empty."""
    _refuse_unknown_epochs(dataset, config)
    train, val, test = (tuple(cloud for cloud in dataset.clouds if cloud.split == split) for split in SPLITS)
    validation = test if config.val_on_test else val
    if dataset.listed:
        training = train
    elif config.train_on_val:
        training = validation
    elif config.trainval:
        ids = {cloud.id for cloud in train}
        training = train + tuple(cloud for cloud in val if cloud.id not in ids)
    else:
        training = train
    if not training:
        kind = "validation cloud (.h5) for train_on_val" if config.train_on_val else "training cloud (.h5)"
        found = f"There is nothing to replay: no {kind} was found."
        raise AuditError(" ".join((found, *dataset.not_checked)))
    return {"train": training, "val": validation, "test": test}


def _refuse_unknown_epochs(dataset: Dataset, config: TrainingConfig) -> None:
    if config.partition_stage:
        raise AuditError(
            f"{config.source} trains EZ-SP's partition stage, whose clouds have one level and no superpoints: "
            "there is nothing to replay. Give the semantic stage's config and clouds."
        )
    if "train" not in config.chains:
        raise AuditError(f"{config.source} has no datamodule.on_device_train_transform to replay. {WHOLE_CONFIG}")
    if config.mini and not dataset.listed:
        raise AuditError(
            f"{config.source} sets datamodule.mini, so SPT trains on a few clouds that only its Python code names. "
            "List them with --clouds, or pass --set datamodule.mini=false."
        )
    if config.all_devices:
        raise AuditError(
            f"{config.source} trains on every device of its machine, and their number decides the last batch of each "
            "epoch. Give it with --set trainer.devices=N."
        )
