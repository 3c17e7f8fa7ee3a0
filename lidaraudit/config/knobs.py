"""The override that changes one parameter of the training chain, under the name that the user knows it by."""

from lidaraudit.config.compose import compose
from lidaraudit.config.interpolation import Tree, dotted
from lidaraudit.config.signatures import SIGNATURES
from lidaraudit.config.training import TrainingConfig

_CHAIN_KEYS = ("on_device_train_transform", "on_device_train_transforms")


def override_for(config: TrainingConfig, generation: int, step: int, parameter: str, value: float) -> str:
    """With the key that feeds the parameter, or else the parameter's own place in the chain."""
    tree, written = Tree(compose(config.source, config.overrides)), config.chains["train"][step]
    chains = [key for name, key in dict(tree.children(("datamodule",)) or ()).items() if name in _CHAIN_KEYS]
    entry = tree.source((*[key for key in chains if tree.children(key) is not None][-1], step))
    position = list(SIGNATURES[generation][written.name]).index(parameter)
    if position < len(written.lparams):
        return f"{dotted(tree.source((*entry, 'lparams', position)))}={value:g}"
    if parameter in written.params:
        return f"{dotted(tree.source((*entry, 'params', parameter)))}={value:g}"
    return f"++{dotted((*entry, 'params', parameter))}={value:g}"
