# An SPT 2 config, cut down to what lidaraudit reads. Training with it crashes once in a few hundred epochs.
trainer:
  max_epochs: 800

datamodule:
  dataloader:
    batch_size: 4
  trainval: false
  val_on_test: true
  xy_tiling: 1

  num_classes: 7
  # The class of each LAS code. 7 is void.
  ID2TRAINID: [7, 0, 1, 1, 1, 0, 0, 6, 2, 7, 1, 7, 7, 7, 7, 7, 3, 7, 7, 7, 4, 7, 5]
  max_intensity: 5000

  partition_hf: [linearity, planarity, scattering, elevation]
  point_hf: [intensity, linearity, planarity, scattering, verticality, elevation]
  edge_hf: [mean_off, std_off, mean_dist, angle_source, angle_target, centroid_dir, centroid_dist, normal_angle,
            log_length, log_surface, log_volume, log_size]

  voxel: 0.1
  knn_r: 10
  graph_gap: [5, 30, 30]
  ground_threshold: 5

  # Try others with, for example, --set datamodule.sample_graph_k=4
  sample_point_min: 32
  sample_point_max: 128
  sample_graph_r: 50
  sample_graph_k: 2
  sample_graph_disjoint: true
  sample_segment_ratio: 0.2
  max_num_nodes: 50000
  max_num_edges: 1000000

  # The whole chain, since SPT names the hash folder after it.
  pre_transform:
    - {transform: SaveNodeIndex, params: {key: sub}}
    - {transform: DataTo, params: {device: cuda}}
    - transform: GridSampling3D
      params:
        size: ${datamodule.voxel}
        hist_key: 'y'
        hist_size: ${eval:'${datamodule.num_classes} + 1'}
    - {transform: KNN, params: {k: 25, r_max: "${datamodule.knn_r}"}}
    - {transform: DataTo, params: {device: cpu}}
    - {transform: GroundElevation, params: {threshold: "${datamodule.ground_threshold}", scale: 20}}
    - transform: PointFeatures
      params:
        keys: ${eval:'${datamodule.partition_hf} + ${datamodule.point_hf}'}
        k_min: 1
        k_min_search: 10
    - {transform: DataTo, params: {device: cuda}}
    - {transform: AdjacencyGraph, params: {k: 10, w: 1}}
    - {transform: ConnectIsolated, params: {k: 1}}
    - {transform: DataTo, params: {device: cpu}}
    - {transform: AddKeysTo, params: {keys: "${datamodule.partition_hf}", to: x, delete_after: false}}
    - transform: CutPursuitPartition
      params: {regularization: [0.1, 0.2, 0.3], spatial_weight: [0.1, 0.01, 0.001], cutoff: [10, 30, 100],
               k_adjacency: 10, iterations: 15}
    - {transform: NAGRemoveKeys, params: {level: all, keys: x}}
    - {transform: NAGTo, params: {device: cuda}}
    - transform: SegmentFeatures
      params: {n_min: 32, n_max: 128, keys: [normal, log_length, log_surface, log_volume, log_size],
               mean_keys: [], std_keys: [], strict: false}
    - transform: RadiusHorizontalGraph
      params: {k_max: 30, gap: "${datamodule.graph_gap}", se_ratio: 0.3, margin: 0.5, chunk_size: [1e6, 1e5, 1e5]}
    - {transform: NAGTo, params: {device: cpu}}

  on_device_train_transform:
    - transform: SampleSubNodes
      params:
        n_min: ${datamodule.sample_point_min}
        n_max: ${datamodule.sample_point_max}
    - transform: SampleRadiusSubgraphs
      params:
        r: ${datamodule.sample_graph_r}
        k: ${datamodule.sample_graph_k}
        disjoint: ${datamodule.sample_graph_disjoint}
    - transform: SampleSegments
      params:
        ratio: ${datamodule.sample_segment_ratio}
        by_size: true
    - transform: NAGRestrictSize
      params:
        num_nodes: ${datamodule.max_num_nodes}
    - transform: NAGCast
    - transform: RandomTiltAndRotate
      params:
        phi: 0.1
    # SPT raises its TypeError here, when sampling has left a level without edges.
    - transform: OnTheFlyHorizontalEdgeFeatures
      params:
        keys: ${datamodule.edge_hf}
    - transform: NAGRestrictSize
      params:
        num_edges: ${datamodule.max_num_edges}
    - transform: NAGAddKeysTo
      params:
        level: 0
        keys: ${datamodule.point_hf}
    - transform: NAGAddSelfLoops
    - transform: NodeSize

  on_device_val_transform:
    - transform: NAGCast
    - transform: OnTheFlyHorizontalEdgeFeatures
      params:
        keys: ${datamodule.edge_hf}
    - transform: NAGAddKeysTo
      params:
        level: 0
        keys: ${datamodule.point_hf}
    - transform: NAGAddSelfLoops
    - transform: NodeSize

  on_device_test_transform: ${datamodule.on_device_val_transform}
