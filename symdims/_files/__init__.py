"""This package reads and writes model files."""

from symdims._files.folder_saving import saving_folder
from symdims._files.formats import MODEL_SUFFIXES, has_model_suffix, is_model
from symdims._files.loading import data_paths, load, stored_bytes
from symdims._files.paths import check_target, is_among, is_inside, is_same, real
from symdims._files.saving import is_data_name, once_path, save, save_text

__all__ = [
    "MODEL_SUFFIXES",
    "check_target",
    "data_paths",
    "has_model_suffix",
    "is_among",
    "is_data_name",
    "is_inside",
    "is_model",
    "is_same",
    "load",
    "once_path",
    "real",
    "save",
    "save_text",
    "saving_folder",
    "stored_bytes",
]
