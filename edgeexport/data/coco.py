"""Box labels in COCO's format."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
from pydantic import BaseModel, FiniteFloat, PositiveInt, ValidationError

from edgeexport.data.sample import Labels
from edgeexport.errors import UserError
from edgeexport.settings import explain


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: PositiveInt
    height: PositiveInt


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    area: float | None = None
    iscrowd: bool | None = None


class _Category(BaseModel):
    id: int
    name: str


class _File(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation] = []
    categories: list[_Category] = []


def find_annotations(folder: Path) -> Path | None:
    """The label file of a folder of images: inside it, or where COCO's own download keeps it."""
    candidates = (
        folder / "annotations.json",
        folder / "_annotations.coco.json",
        folder.parent / "annotations" / f"instances_{folder.name}.json",
    )
    return next((path for path in candidates if path.is_file()), None)


def read_annotations(file: Path, folder: Path) -> dict[Path, Labels | None]:
    """Each image that the file lists, with its labels; None if the file labels no image at all."""
    try:
        content = _File.model_validate(json.loads(file.read_bytes()))
    except ValidationError as error:
        raise UserError(
            f"{file} is not in COCO's format: {explain(error, _File)[:300]} "
            "Mend it, or move it away to use the pictures without labels."
        ) from None
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}. Mend it, or move it away.") from None
    objects = defaultdict(list)
    for annotation in content.annotations:
        objects[str(annotation.image_id)].append(annotation)
    names = {category.id: category.name for category in content.categories}
    found: dict[Path, Labels | None] = {}
    for image in content.images:
        mine = objects[str(image.id)]
        labels = Labels(
            boxes=np.array([a.bbox for a in mine], np.float64).reshape(-1, 4),
            classes=np.array([a.category_id for a in mine], np.int64),
            crowd=np.array([bool(a.iscrowd) for a in mine], bool),
            areas=np.array([a.bbox[2] * a.bbox[3] if a.area is None else a.area for a in mine], np.float64),
            size=(image.width, image.height),
            names=names,
        )
        found[_locate(image.file_name, folder, file)] = labels if content.annotations else None
    return found


def _locate(name: str, folder: Path, file: Path) -> Path:
    relative = Path(name.replace("\\", "/"))
    for path in (folder / relative, folder / "images" / relative, folder / relative.name):
        if path.is_file():
            return path
    raise UserError(
        f"{file} lists the image '{name}', which is not in {folder}. Add it, or remove its entry."
    )
