trainer:
  max_epochs: 800
  devices: 1
model:
  training_partition_stage: false
datamodule:
  dataloader:
    batch_size: 4
  ID2TRAINID:
  - 7
  - 0
  - 1
  - 1
  - 1
  - 0
  - 0
  - 6
  - 2
  - 7
  - 1
  - 7
  - 7
  - 7
  - 7
  - 7
  - 3
  - 7
  - 7
  - 7
  - 4
  - 7
  - 5
  data_dir: null
  num_classes: 7
  max_intensity: 5000.0
  voxel: 0.1
  trainval: false
  val_on_test: true
  train_on_val: false
  mini: false
  nano: false
  point_hf:
  - intensity
  - linearity
  - planarity
  - scattering
  - verticality
  - elevation
  post_cnn_point_hf: []
  partition_hf:
  - linearity
  - planarity
  - scattering
  - elevation
  segment_hf: []
  segment_base_hf: []
  segment_mean_hf: []
  segment_std_hf: []
  edge_hf:
  - mean_off
  - std_off
  - mean_dist
  - angle_source
  - angle_target
  - centroid_dir
  - centroid_dist
  - normal_angle
  - log_length
  - log_surface
  - log_volume
  - log_size
  v_edge_hf: []
  point_load_keys: null
  segment_load_keys: null
  xy_tiling: null
  pc_tiling: null
  pre_transform:
  - transform: GridSampling3D
    params:
      size: 0.1
  - transform: KNN
    params:
      k: 25
      r_max: 10
  - transform: GroundElevation
    params:
      threshold: 5
      scale: 20
  - transform: CutPursuitPartition
    params:
      regularization:
      - 0.1
      - 0.2
      - 0.3
      spatial_weight:
      - 0.1
      - 0.01
      - 0.001
      cutoff:
      - 10
      - 30
      - 100
  - transform: RadiusHorizontalGraph
    params:
      k_max: 30
      gap:
      - 5
      - 30
      - 30
  on_device_train_transform:
  - transform: SampleSubNodes
    params:
      n_min: 32
      n_max: 128
  - transform: SampleRadiusSubgraphs
    params:
      r: 50
      k: 2
      disjoint: true
  - transform: SampleSegments
    params:
      ratio: 0.2
      by_size: true
  - transform: NAGRestrictSize
    params:
      num_nodes: 50000
  - transform: NAGCast
  - transform: RandomTiltAndRotate
    params:
      phi: 0.1
  - transform: OnTheFlyHorizontalEdgeFeatures
    params:
      keys:
      - mean_off
      - std_off
      - mean_dist
      - angle_source
      - angle_target
      - centroid_dir
      - centroid_dist
      - normal_angle
      - log_length
      - log_surface
      - log_volume
      - log_size
  - transform: NAGRestrictSize
    params:
      num_edges: 1000000
  - transform: NAGAddKeysTo
    params:
      level: 0
      keys:
      - intensity
      - linearity
      - planarity
      - scattering
      - verticality
      - elevation
  - transform: NAGAddSelfLoops
  - transform: NodeSize
  on_device_val_transform:
  - transform: NAGCast
  - transform: OnTheFlyHorizontalEdgeFeatures
    params:
      keys:
      - mean_off
      - std_off
      - mean_dist
      - angle_source
      - angle_target
      - centroid_dir
      - centroid_dist
      - normal_angle
      - log_length
      - log_surface
      - log_volume
      - log_size
  - transform: NAGAddKeysTo
    params:
      level: 0
      keys:
      - intensity
      - linearity
      - planarity
      - scattering
      - verticality
      - elevation
  - transform: NAGAddSelfLoops
  - transform: NodeSize
  on_device_test_transform:
  - transform: NAGCast
  - transform: OnTheFlyHorizontalEdgeFeatures
    params:
      keys:
      - mean_off
      - std_off
      - mean_dist
      - angle_source
      - angle_target
      - centroid_dir
      - centroid_dist
      - normal_angle
      - log_length
      - log_surface
      - log_volume
      - log_size
  - transform: NAGAddKeysTo
    params:
      level: 0
      keys:
      - intensity
      - linearity
      - planarity
      - scattering
      - verticality
      - elevation
  - transform: NAGAddSelfLoops
  - transform: NodeSize
