"""A model's folder as Hugging Face lays it out: an ONNX file, and the two files that describe it."""

from pathlib import Path

from weldnn.errors import ModelError

PREPROCESSOR, CONFIGURATION = "preprocessor_config.json", "config.json"


def model_in(folder: Path) -> Path:
    found = sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")])
    usual = [path for path in found if path.name == "model.onnx"]
    if usual or (len(found) == 1 and descriptions(found[0], in_folder=True)):
        return (usual or found)[0]
    advice = f"name one of {', '.join(map(str, found))}" if found else "export it to ONNX"
    raise ModelError(f"{folder}: cannot read the model: the folder has no model.onnx; {advice}")


def descriptions(model: Path, in_folder: bool) -> dict[str, str]:
    """The files' text, as metadata. Beside a model that was named itself, a lone config.json may be anything."""
    for folder in [model.parent, model.absolute().parent.parent][: 1 + (model.absolute().parent.name == "onnx")]:
        paths = [path for name in (PREPROCESSOR, CONFIGURATION) if (path := folder / name).is_file()]
        if paths and (in_folder or paths[0].name == PREPROCESSOR):
            return {path.name: _text(path) for path in paths}
    return {}


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ModelError(f"{path}: {getattr(error, 'strerror', 'it is not UTF-8 text')}") from None
