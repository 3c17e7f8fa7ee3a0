"""Every way in which SPT 2 and SPT 3 run a chain differently."""

from dataclasses import dataclass

from lidaraudit.formats.cloud import Generation


@dataclass(frozen=True)
class Rules:
    generation: Generation
    shuffles_clouds: bool
    """Clouds take their turns at giving centres in random order."""
    crops_across_clouds: bool
    """A radius crop compares stored positions across all the clouds of the batch."""
    includes_radius: bool
    """A node exactly at the radius is inside the crop."""
    copies_when_uncropped: bool
    """Disjoint crops with no radius give one copy of the batch per centre."""
    skips_unchanged_levels: bool
    """A selection leaves alone a level that loses no node, and the next level along then loses its link."""
    weighs_by_node_size: bool
    """`by_size` reads `node_size` where there is one, whatever was sampled since."""
    takes_bound_lists: bool
    """`SampleEdges` and `NAGRestrictSize` accept one bound per level."""
    clamps_crop_level: bool
    """An `i_level` out of range means the top."""
    samples_edges_by_top_bounds: bool
    """`SampleEdges` applies the top level's bounds to every level named."""
    skips_equal_sub_levels: bool
    """`SampleSubNodes` does nothing when `low == high`."""
    widens_on_load: bool
    """Every integer key is loaded as int64."""
    takes_dtype_names: bool
    """`NAGCast` accepts a type written as text."""
    takes_key_lists: bool
    """Jitter and dropout accept a list of keys."""
    drops_up_to_level: bool
    """To the dropouts, the level 'i-' includes i."""
    counts_level_settings: bool
    """A step raises when it has not exactly one setting for each level."""
    joins_keys_at_once: bool
    """`NAGAddKeysTo` concatenates once, even when it found nothing."""
    atomic_adjacency: str
    """The name of the instance graph that joins superpoints whose voxels are close."""


RULES: dict[Generation, Rules] = {
    2: Rules(
        generation=2,
        shuffles_clouds=False,
        crops_across_clouds=True,
        includes_radius=False,
        copies_when_uncropped=True,
        skips_unchanged_levels=False,
        weighs_by_node_size=True,
        takes_bound_lists=True,
        clamps_crop_level=True,
        samples_edges_by_top_bounds=False,
        skips_equal_sub_levels=False,
        widens_on_load=True,
        takes_dtype_names=False,
        takes_key_lists=False,
        drops_up_to_level=True,
        counts_level_settings=False,
        joins_keys_at_once=False,
        atomic_adjacency="radius",
    ),
    3: Rules(
        generation=3,
        shuffles_clouds=True,
        crops_across_clouds=False,
        includes_radius=True,
        copies_when_uncropped=False,
        skips_unchanged_levels=True,
        weighs_by_node_size=False,
        takes_bound_lists=False,
        clamps_crop_level=False,
        samples_edges_by_top_bounds=True,
        skips_equal_sub_levels=True,
        widens_on_load=False,
        takes_dtype_names=True,
        takes_key_lists=True,
        drops_up_to_level=False,
        counts_level_settings=True,
        joins_keys_at_once=True,
        atomic_adjacency="radius-atomic",
    ),
}
