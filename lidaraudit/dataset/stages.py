"""The clouds that SPT runs each of its three chains on."""

from lidaraudit.config.training import STAGES, WHOLE_CONFIG, TrainingConfig
from lidaraudit.dataset.files import SPLITS, DataFile, Dataset
from lidaraudit.errors import AuditError


def stage_clouds(dataset: Dataset, config: TrainingConfig) -> dict[str, tuple[DataFile, ...]]:
    """The clouds of "train", "val" and "test". Raises when a training epoch cannot be known, or would be empty."""
    _refuse_unknown_epochs(dataset, config)
    stages = clouds_by_stage(dataset, config)
    if not stages["train"]:
        kind = "validation cloud (.h5) for train_on_val" if config.train_on_val else "training cloud (.h5)"
        found = f"There is nothing to replay: no {kind} was found."
        raise AuditError(" ".join((found, *dataset.not_checked)))
    return stages


def clouds_by_stage(dataset: Dataset, config: TrainingConfig) -> dict[str, tuple[DataFile, ...]]:
    """The same, where any stage may have none."""
    stages: dict[str, tuple[DataFile, ...]] = dict.fromkeys(STAGES, ())
    for split in SPLITS:
        own = [cloud for cloud in dataset.clouds if cloud.split == split]
        used = stages_of(split, config)
        if dataset.listed:
            used = ["train"] if split == "train" else [stage for stage in used if stage != "train"]
        for stage in used:
            # A cloud that two splits share counts once.
            shared = {cloud.id for cloud in stages[stage]}
            stages[stage] += tuple(cloud for cloud in own if cloud.id not in shared)
    return stages


def stages_of(split: str, config: TrainingConfig) -> list[str]:
    """The chains that SPT runs on the clouds of a split."""
    validated = split == ("test" if config.val_on_test else "val")
    trained = validated if config.train_on_val else split == "train" or (split == "val" and config.trainval)
    return [stage for stage, runs in zip(STAGES, (trained, validated, split == "test"), strict=True) if runs]


def is_confirmed(dataset: Dataset, config: TrainingConfig) -> bool:
    """Whether the user named the training clouds, so that their number is SPT's."""
    return dataset.listed or all(cloud.path in dataset.named for cloud in clouds_by_stage(dataset, config)["train"])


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
