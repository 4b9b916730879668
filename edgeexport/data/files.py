"""Finding the samples in a folder, and reading them."""

import functools
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from edgeexport.data import coco, images, nuscenes
from edgeexport.data.sample import Labels, Raw, Record
from edgeexport.errors import UserError, first_line, suggest
from edgeexport.progress import note

ARRAY_SUFFIXES = (".npy", ".npz")


def find_records(path: Path) -> list[Record]:
    """The samples of a folder, a nuScenes root, a COCO label file or a single file, in natural order."""
    if not path.exists():
        neighbours = (entry.name for entry in path.parent.glob("*") if entry.suffix == path.suffix)
        nearest = "" if "*" in path.name else suggest(path.name, neighbours, 0.7)
        raise UserError(
            f"The data path {path} does not exist.{nearest or ' Give the folder that holds the samples.'}"
        )
    if tables := nuscenes.find_tables(path):
        return nuscenes.read_records(tables)
    folder = path if path.is_dir() else path.parent
    annotations = coco.find_annotations(path) if path.is_dir() else path if path.suffix == ".json" else None
    files: dict[Path, Labels | None]
    if annotations is not None:
        files = coco.read_annotations(annotations, folder)
    elif path.is_dir():
        # Only the last pattern follows links to folders.
        found = next(filter(None, (_samples(path.glob(x), path) for x in ("*", "**/*", "*/**/*"))), [])
        files = dict.fromkeys(_without_labels(found))
    else:
        files = {path: None} if _is_sample(path) else {}
    if not files:
        kinds = sorted(
            {entry.suffix or entry.name for entry in (path.glob("*") if path.is_dir() else [path])}
        )
        raise UserError(
            f"No samples in {path}: expected images, .npy or .npz files, a COCO folder or a nuScenes root; "
            f"found {', '.join(kinds[:8]) or 'an empty folder'}. Give the folder that holds them."
        )
    relative = {file: _relative(file, folder) for file in files}
    stems = Counter(name.with_suffix("") for name in relative.values())
    records = []
    for file in sorted(files, key=lambda file: _natural(relative[file])):
        stem = relative[file].with_suffix("")
        name = (stem if stems[stem] == 1 else relative[file]).as_posix()
        records.append(Record(name, functools.partial(read_file, file), file, files[file]))
    return records


def _relative(file: Path, folder: Path) -> Path:
    """Results are written under this name, so it never leads out of a folder."""
    inside = file.is_relative_to(folder) and ".." not in file.relative_to(folder).parts
    return file.relative_to(folder) if inside else Path(file.name)


def _is_sample(path: Path) -> bool:
    return path.suffix.lower() in (*images.SUFFIXES, *ARRAY_SUFFIXES) and not path.is_dir()


def _samples(paths: Iterable[Path], folder: Path) -> list[Path]:
    def hidden(path: Path) -> bool:
        return any(part.startswith(".") or part == "__MACOSX" for part in path.relative_to(folder).parts)

    return [path for path in paths if _is_sample(path) and not hidden(path)]


def _without_labels(files: list[Path]) -> list[Path]:
    """If each .npy file is named after a picture beside it, it describes that picture."""
    pictures = {file.with_suffix("") for file in files if file.suffix.lower() in images.SUFFIXES}
    arrays = {file for file in files if file.suffix.lower() == ".npy"}
    if not arrays or any(file.with_suffix("") not in pictures for file in arrays):
        return files
    note(f"Skipping {len(arrays)} .npy files as labels, since each lies beside a picture of its name.")
    return [file for file in files if file not in arrays]


def _natural(path: Path) -> tuple[list[int | str], str]:
    """Puts frame2 before frame10."""
    pieces = re.split(r"([0-9]+)", path.as_posix().casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], str(path)


def read_file(path: Path) -> Raw:
    return read_arrays(path) if path.suffix.lower() in ARRAY_SUFFIXES else images.open_image(path)


def read_arrays(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        reason = "It is damaged, or holds Python objects." if "pickle" in str(error) else first_line(error)
        raise UserError(
            f"Cannot read the arrays in {path}: {reason} Save plain arrays with numpy.save or numpy.savez, "
            "and wrap a model that takes lists or dicts in a module that builds them from tensors."
        ) from None


def write_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """As `numpy.savez`, but for any names: that function takes `file` for its own argument."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
