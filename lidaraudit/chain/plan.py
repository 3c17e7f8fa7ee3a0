"""A config's chain, made ready to run on one dataset's skeletons."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from lidaraudit.chain.actions import Action, DropNodes
from lidaraudit.chain.batches import Batches, Setting
from lidaraudit.chain.crops import Crop, HopCrop, RadiusCrop
from lidaraudit.chain.edges import with_all_edges
from lidaraudit.chain.params import Params
from lidaraudit.chain.transforms import EDGE_FEATURES, TRANSLATIONS, VALUE_STEPS, UnmodelledError
from lidaraudit.config.training import Step
from lidaraudit.config.transforms import bind
from lidaraudit.errors import AuditError

_STRUCTURE = {"edge_index", "super_index", "sub"}


@dataclass(frozen=True)
class PlannedStep:
    name: str
    step: Step | None
    """With every parameter by name. None for one that the user declared harmless and that is not run."""
    actions: tuple[Action, ...] = ()


@dataclass(frozen=True)
class Chain:
    setting: Setting
    steps: tuple[PlannedStep, ...]
    taken_on_trust: tuple[str, ...] = ()
    """The transforms and parameters that were declared harmless and that the chain has."""

    @property
    def judged_at(self) -> int:
        """How many steps come before the edge features, where a batch is judged."""
        return next((at for at, step in enumerate(self.steps) if step.name == EDGE_FEATURES), len(self.steps))

    def actions(self) -> Iterator[tuple[int, Action]]:
        return ((at, action) for at, step in enumerate(self.steps) for action in step.actions)

    def name_of(self, step: int) -> str:
        return self.steps[step].name if 0 <= step < len(self.steps) else ""

    def without_late_edge_work(self) -> "Chain":
        """The same verdicts for less: once a batch is judged, only a k-hop crop still looks at its edges."""
        needed = max([self.judged_at, *(at for at, action in self.actions() if isinstance(action, HopCrop))])
        late = (replace(s, actions=tuple(a for a in s.actions if not a.only_edges)) for s in self.steps[needed:])
        return replace(self, steps=(*self.steps[:needed], *late))

    def states(self, batches: Batches) -> Iterator[Batches]:
        """The batches as they start, and after each step. A step with no action gives the same object again."""
        yield batches
        for at, step in enumerate(self.steps):
            for action in step.actions:
                batches = action(replace(batches, step=at))
                if batches.listed is not None:
                    batches = with_all_edges(batches)
            yield batches


def plan_chain(steps: Sequence[Step], setting: Setting, harmless: Collection[str] = ()) -> Chain:
    """Raises `AuditError` at a step that cannot be modelled and that `harmless` does not name."""
    planned: list[PlannedStep] = []
    trusted: list[str] = []
    changed: dict[str, str] = {}  # key: the step that changed it
    for written in steps:
        step = bind(written, setting.rules.generation, harmless)
        try:
            actions = () if step is None else _translate(step, setting, changed)
        except UnmodelledError as reason:
            _refuse_unless_harmless(written.name, str(reason), harmless)
            step, actions = None, ()
        trusted += [f"{step.name}.{name}" for name in written.params if name not in step.params] if step else []
        trusted += [] if step else [written.name]
        for key in sorted(_keys_read(actions, written.name, setting) & changed.keys()):
            moved = "moves the nodes" if key == "pos" else f"changes {key}"
            _refuse_unless_harmless(changed[key], f"it {moved} before {written.name}", harmless)
            trusted.append(changed[key])
        planned.append(PlannedStep(written.name, step, actions))
    return Chain(setting, tuple(planned), tuple(dict.fromkeys(trusted)))


def _translate(step: Step, setting: Setting, changed: dict[str, str]) -> tuple[Action, ...]:
    params = Params(step)
    if step.name in VALUE_STEPS:
        changed.update(dict.fromkeys(VALUE_STEPS[step.name](params), step.name))
        return ()
    if step.name not in TRANSLATIONS:
        raise UnmodelledError("lidaraudit has no model of it in an on-device chain")
    if step.name == "NodeSize" and params["low"] == -1:  # sizes then count raw points
        changed["size"] = step.name
    return tuple(TRANSLATIONS[step.name](params, setting))


def _keys_read(actions: Sequence[Action], name: str, setting: Setting) -> set[str]:
    keys = {"edge_index"} if name == EDGE_FEATURES else set()
    for action in actions:
        if isinstance(action, Crop | DropNodes):
            weights = action.draw.weights if isinstance(action, Crop) else action.weights
            keys |= _STRUCTURE | ({"pos"} if isinstance(action, RadiusCrop) else set())
            keys |= {"y"} if weights.by_class else set()
            keys |= {"size"} if weights.by_size else set()
            keys |= {"node_size"} if weights.by_size and setting.rules.weighs_by_node_size else set()
    return keys


def _refuse_unless_harmless(name: str, reason: str, harmless: Collection[str]) -> None:
    if name not in harmless:
        raise AuditError(
            f"{name} cannot be replayed: {reason}. Run SPT's own code with --spt or, if it cannot change which "
            f"nodes are kept, pass --harmless {name}."
        )
