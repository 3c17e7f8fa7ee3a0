datamodule:
  _target_: src.toy.DataModule
  data_dir: data
  dataloader:
    batch_size: 2
    num_workers: 0
  fault: drop
  on_device_test_transform:
  - transform: OnTheFlyHorizontalEdgeFeatures
  on_device_train_transform:
  - params:
      fault: drop
      rate: 1
    transform: Planted
  - transform: OnTheFlyHorizontalEdgeFeatures
  on_device_val_transform:
  - transform: OnTheFlyHorizontalEdgeFeatures
  rate: 1
  train:
  - birds
  - lake
  - sliver
  - town_a
  - town_b
  val:
  - islet
