"""The transforms of each SPT generation: their parameters in order, and their defaults."""

# ruff: noqa: SIM905

from typing import Any

Signature = dict[str, Any]

REQUIRED = object()


def _takes(*required: str, **defaults: Any) -> Signature:
    return {**dict.fromkeys(required, REQUIRED), **defaults}


_CONTRAST = _takes(p=0.2, blend=None, x_idx=None)
_COLOR_DROP = _takes(p=0.2, x_idx=None)
_NORMALIZE = _takes(mean=[0.5136457, 0.49523646, 0.44921124], std=[0.18308958, 0.18415008, 0.19252081], x_idx=None)
_DROPOUT = _takes(p=0.5, key=None, inplace=False, to_mean=False)
_ADD_KEYS = _takes(keys=None, to="x", strict=True, delete_after=True)
_NEIGHBOUR_FILTER = _takes("k_min", r_max=1, recursive=False, update_sub=False, update_super=False)
_CROP = _takes(i_level=1, k=1, by_size=False, by_class=False, use_batch=True, disjoint=False)
_KNN = _takes(k=50, r_max=1, oversample=False, self_is_neighbor=False, verbose=False)
_CUT_PURSUIT = _takes(regularization=0.05, spatial_weight=1, cutoff=10, parallel=True, iterations=10, k_adjacency=5)
_GRAPH_SEARCH = _takes(k_min=1, k_max=100, gap=0, se_ratio=0.2, se_min=20, cycles=3)
_GRAPH_EDGES = _takes(margin=0.2, chunk_size=100000, halfspace_filter=True, bbox_filter=True, target_pc_flip=True)
_GRAPH_EDGES |= _takes(source_pc_sort=False, keys=None)
_INSTANCES = _takes(level=1, num_classes=None, adjacency_mode="radius", k_max=30, radius=1, use_batch=True)
_INSTANCES |= _takes(centroid_mode="iou", centroid_level=1, smooth_affinity=True)
_HISTOGRAMS = _takes(mode="mean", hist_key=None, hist_size=None, inplace=False)
_CAST_2 = _takes(fp_dtype="torch.float", int_dtype="torch.long", rgb_to_float=True)
_CAST_3 = _takes(fp_dtype="torch.float", int_dtype="torch.long", pos_dtype=None, rgb_to_float=True)
_CAST_3 |= _takes(optimal_int_dtype=False)

_SHARED = {
    "AddKeysTo": _ADD_KEYS,
    "AdjacencyGraph": _takes(k=10, w=-1),
    "CenterPosition": _takes(),
    "ColorAutoContrast": _CONTRAST,
    "ColorDrop": _COLOR_DROP,
    "ColorNormalize": _NORMALIZE,
    "ConnectIsolated": _takes(k=1),
    "DataTo": _takes("device"),
    "DelaunayHorizontalGraph": _takes(n_max_edge=64, n_min=5, max_dist=-1, keys=None),
    "DropoutColumns": _DROPOUT,
    "DropoutRows": _DROPOUT,
    "HelloWorld": _takes(),
    "Inliers": _NEIGHBOUR_FILTER,
    "NAGAddKeysTo": _takes(level="all", **_ADD_KEYS),
    "NAGAddSelfLoops": _takes(),
    "NAGColorAutoContrast": _takes(**_CONTRAST, level="all"),
    "NAGColorDrop": _takes(**_COLOR_DROP, level="all"),
    "NAGColorNormalize": _takes(**_NORMALIZE, level="all"),
    "NAGDropoutColumns": _takes(level="all", **_DROPOUT),
    "NAGDropoutRows": _takes(level="all", **_DROPOUT),
    "NAGJitterKey": _takes(key=None, sigma=0.01, trunc=0.05, strict=False),
    "NAGPropagatePointInstances": _takes(strict=False),
    "NAGRemoveKeys": _takes(level="all", keys=None, strict=False),
    "NAGRestrictSize": _takes(level="1+", num_nodes=0, num_edges=0),
    "NAGSaveNodeIndex": _takes(key=None),
    "NAGSelectByKey": _takes(key=None, level=0, negation=False, strict=True, delete_after=True),
    "NAGSelectColumns": _takes(level="all", key=None, idx=None),
    "NAGTo": _takes("device"),
    "NAGToData": _takes(),
    "NodeSize": _takes(low=0),
    "OnTheFlyHorizontalEdgeFeatures": _takes(keys=None, use_mean_normal=False),
    "OnTheFlyVerticalEdgeFeatures": _takes(keys=None, use_mean_normal=False),
    "Outliers": _NEIGHBOUR_FILTER,
    "RandomAnisotropicScale": _takes(delta=0.2),
    "RandomAxisFlip": _takes(axis=0, p=0.5),
    "RandomTiltAndRotate": _takes(phi=5, theta=180),
    "RemoveKeys": _takes(keys=None, strict=False),
    "RestrictSize": _takes(num_nodes=0, num_edges=0),
    "RoomPosition": _takes(elevation=False),
    "SampleEdges": _takes(level="1+", n_min=16, n_max=32),
    "SampleKHopSubgraphs": _takes(hops=2, **_CROP),
    "SampleRecursiveMainXYAxisTiling": _takes(x=0, steps=2),
    "SampleSegments": _takes(ratio=0.2, by_size=False, by_class=False),
    "SampleSubNodes": _takes(high=1, low=0, n_max=32, n_min=16, mask=None),
    "SampleXYTiling": _takes(x=0, y=0, tiling=2),
    "SaveNodeIndex": _takes(key=None),
    "SegmentFeatures": _takes(n_max=32, n_min=5, keys=None, mean_keys=None, std_keys=None, strict=True),
    "SelectColumns": _takes(key=None, idx=None),
    "Shuffle": _takes(),
}

_SPT2 = {
    "Cast": _CAST_2,
    "CutPursuitPartition": _takes(**_CUT_PURSUIT, verbose=False),
    "DataToNAG": _takes(),
    "GridPartition": _takes(size=2),
    "GridSampling3D": _takes("size", quantize_coords=False, **_HISTOGRAMS, verbose=False),
    # Up to 2.0 it takes the first two. Later releases replace `threshold` with the rest.
    "GroundElevation": _takes(
        threshold=1.5, scale=3.0, z_threshold=1.5, verticality_threshold=None, xy_grid=None, model="ransac"
    ),
    "KNN": _KNN,
    "NAGCast": _CAST_2,
    "OnTheFlyInstanceGraph": _INSTANCES,
    "PointFeatures": _takes(keys=None, k_min=5, k_step=-1, k_min_search=25, overwrite=True),
    "RadiusHorizontalGraph": _GRAPH_SEARCH | _GRAPH_EDGES,
    "SampleRadiusSubgraphs": _takes(r=2, **_CROP),
}

_SPT3 = {
    "Cast": _CAST_3,
    "CutPursuitPartition": _takes(**_CUT_PURSUIT, edge_reduce="add", verbose=False),
    "DataToNAG": _takes(i_level=0),
    "GreedyContourPriorPartition": _takes("reg", "min_size", spatial_weight=None, edge_weight_mode="unit", d_0=None)
    | _takes(edge_reduce="add", k=0, w_adjacency=0, max_iterations=-1, verbose=False, sharding=None),
    "GridPartition": _takes(size=2, dim=2),
    "GridSampling3D": _takes(
        "size", quantize_coords=False, allow_negative_coords=False, **_HISTOGRAMS, chunk_size=10000000, verbose=False
    ),
    "GroundElevation": _takes(z_threshold=None, verticality_threshold=None, xy_grid=None, model="ransac", scale=3.0),
    "KNN": _takes(**_KNN, save_as_csr=False),
    "NAGAdjacencyGraph": _takes(k=10, w=-1, level=0),
    "NAGCast": _CAST_3,
    "NAGKNN": _takes(level="all", **_KNN, save_as_csr=False),
    "OnTheFlyInstanceGraph": _INSTANCES | _takes(adjacency_mode="radius-atomic"),
    "PointFeatures": _takes(
        keys=None, k_min=5, k_step=-1, k_min_search=25, add_self_as_neighbor=True, chunk_size=100000, overwrite=True
    ),
    "PretrainedCNN": _takes(
        "first_stage", "ckpt_path", partition_hf=None, norm_mode="graph", device="cuda", verbose=False
    ),
    "QuantizePointCoordinates": _takes("size", allow_negative_coords=False),
    "RadiusHorizontalGraph": _takes(**_GRAPH_SEARCH, pca_on_cpu=False, **_GRAPH_EDGES, verbose=False),
    "SampleRadiusSubgraphs": _takes(r=2, k_max=10000, **_CROP, cylindrical=False),
}

SIGNATURES: dict[int, dict[str, Signature]] = {2: _SHARED | _SPT2, 3: _SHARED | _SPT3}

# Parameters that a transform hands on to a function of its own, and whose defaults lie there.
PASSED_ON = {
    "GroundElevation": """random_state residual_threshold k r_max layers batch_ratio lr lr_decay weight_decay criterion
        steps check_every_n_steps device verbose""".split()
}

# SPT looks here for a name that it does not define. The parameters vary with the torch_geometric release.
TORCH_GEOMETRIC = frozenset(
    """AddGPSE AddLaplacianEigenvectorPE AddMetaPaths AddRandomMetaPaths AddRandomWalkPE AddRemainingSelfLoops
    AddSelfLoops Cartesian Center Compose ComposeFilters Constant Delaunay Distance FaceToEdge FeaturePropagation
    FixedPoints GCNNorm GDC GenerateMeshNormals GridSampling HalfHop IndexToMask KNNGraph LaplacianLambdaMax
    LargestConnectedComponents LineGraph LinearTransformation LocalCartesian LocalDegreeProfile MaskToIndex
    NodePropertySplit NormalizeFeatures NormalizeRotation NormalizeScale OneHotDegree Pad PointPairFeatures Polar
    RadiusGraph RandomFlip RandomJitter RandomLinkSplit RandomNodeSplit RandomRotate RandomScale RandomShear
    RandomTranslate RemoveDuplicatedEdges RemoveIsolatedNodes RemoveSelfLoops RemoveTrainingClasses RootedEgoNets
    RootedRWSubgraph SIGN SVDFeatureReduction SamplePoints Spherical TargetIndegree ToDense ToDevice ToSLIC
    ToSparseTensor ToUndirected TwoHop VirtualNode""".split()
)
