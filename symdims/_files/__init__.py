"""Reading and writing model files."""

from symdims._files.data_files import data_paths, stored_bytes
from symdims._files.folder_saving import saving_folder
from symdims._files.loading import load
from symdims._files.saving import is_data_name, save, save_text
from symdims._files.target import check_target

__all__ = ["check_target", "data_paths", "is_data_name", "load", "save", "save_text", "saving_folder", "stored_bytes"]
