datamodule:
  _target_: src.toy.DataModule
  data_dir: ${oc.env:PROJECT_ROOT}/data
  train: [birds, lake, sliver, town_a, town_b]
  val: [islet]
  rate: 0.3
  fault: drop
  dataloader:
    batch_size: 2
    num_workers: 0
  on_device_train_transform:
    - transform: Planted
      params:
        rate: ${datamodule.rate}
        fault: ${datamodule.fault}
    - transform: OnTheFlyHorizontalEdgeFeatures
  on_device_val_transform:
    - transform: OnTheFlyHorizontalEdgeFeatures
  on_device_test_transform: ${datamodule.on_device_val_transform}
callbacks: {}
trainer:
  default_root_dir: run
  accelerator: cpu
  devices: 1
  strategy: auto
  max_epochs: 12
  enable_checkpointing: false
  enable_progress_bar: false
