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

  # The steps that the checks of raw tiles look at.
  pre_transform:
    - transform: GridSampling3D
      params:
        size: ${datamodule.voxel}
    - transform: KNN
      params:
        k: 25
        r_max: ${datamodule.knn_r}
    - transform: GroundElevation
      params:
        threshold: ${datamodule.ground_threshold}
        scale: 20
    - transform: CutPursuitPartition
      params:
        regularization: [0.1, 0.2, 0.3]
        spatial_weight: [0.1, 0.01, 0.001]
        cutoff: [10, 30, 100]
    - transform: RadiusHorizontalGraph
      params:
        k_max: 30
        gap: ${datamodule.graph_gap}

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
