"""A stand-in with the interface of SPT's `BaseDataset`, and with its habit of computing every list again."""

from pathlib import Path


class BaseDataset:
    def __init__(self, root, stage, custom_hash, xy_tiling=None, val_mixed_in_train=False, **kwargs):
        self.stage, self.val_mixed_in_train, self.pre_transform_hash = stage, val_mixed_in_train, custom_hash
        self.xy_tiling = (xy_tiling, xy_tiling) if (xy_tiling or 1) > 1 else None
        self.check_cloud_ids()
        self.root = f"{root}/survey"
        self._download()
        self._process()

    @property
    def all_cloud_ids(self):
        nx, ny = self.xy_tiling or (0, 0)
        suffixes = [f"__TILE_{x + 1}-{y + 1}_OF_{nx}-{ny}" for x in range(nx) for y in range(ny)] or [""]
        return {split: [i + end for i in ids for end in suffixes] for split, ids in self.all_base_cloud_ids.items()}

    def check_cloud_ids(self):
        both = set(self.all_cloud_ids["train"]) & set(self.all_cloud_ids["val"])
        assert self.val_mixed_in_train or not both, "Cloud ids must be unique"

    @property
    def processed_paths(self):
        splits = ("train", "val") if self.stage == "trainval" else (self.stage,)
        folder = f"{self.root}/processed"
        return [f"{folder}/{s}/{self.pre_transform_hash}/{i}.h5" for s in splits for i in sorted(self.all_cloud_ids[s])]

    @property
    def raw_paths(self):
        return [self.processed_to_raw_path(path) for path in self.processed_paths]

    def processed_to_raw_path(self, path):
        assert any(Path(path).stem in ids for ids in self.all_cloud_ids.values())
        return f"{self.root}/raw/{Path(path).stem.partition('__TILE')[0]}{self.suffix}"

    def __len__(self):
        return len(self.processed_paths)

    def download_dataset(self):
        raise NotImplementedError

    def _download(self):
        raise RuntimeError("a download would start here")

    def _process(self):
        raise RuntimeError("hours of preprocessing would start here")
