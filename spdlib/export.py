"""Export a model to ONNX, and check the file in onnxruntime before it gets its name."""

import copy
import hashlib
import io
import json
import tempfile
from contextlib import redirect_stderr
from importlib.util import find_spec
from pathlib import Path

import torch

from spdlib.heads import Pooling, head_class, list_heads
from spdlib.heads.options import Size, checked
from spdlib.inference import TrainedModel
from spdlib.model import Model

#: The relative error that the exported logits may have.
TOLERANCE = 1e-3


def export_onnx(model: Model, path: str | Path, image_size: int | None = None) -> Path:
    """Write one file that maps `images` (batch, 3, size, size), normalised, to `logits`.

    A model from `load_model` knows its image size, and the file's metadata then holds the class
    names and the preprocessing, each as JSON. Only an unchanged earlier export is replaced.
    """
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise ModuleNotFoundError(f"export_onnx needs more: pip install {' '.join(missing)}")
    import onnxruntime

    spec = model.spec if isinstance(model, TrainedModel) else {}
    size = checked("image_size", image_size or spec.get("image_size"), Size)
    path = Path(path).expanduser()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"can't write {path}: the folder {path.parent} does not exist")
    if path.exists() and not _is_as_exported(path):
        raise FileExistsError(f"{path} was edited or holds something else; choose another name")
    model = copy.deepcopy(model).to("cpu", torch.float32).eval().requires_grad_(False)
    shape = 3, len(model.backbone.mean), size, size
    images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected = model(images)
    kind = next(type(module) for module in model.head.modules() if isinstance(module, Pooling))
    head = next((name for name in list_heads() if head_class(name) is kind), kind.__name__)
    refusal = (
        f"the head {head!r} can't be exported to ONNX with this backbone and these options; "
        "gap, isqrt_cov, precision and isice can, at their defaults"
    )
    try:
        with redirect_stderr(io.StringIO()):  # a failure prints the whole graph
            program = torch.onnx.export(
                model,
                (images[:2],),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ValueError(refusal) from error
    assert program is not None
    for key, value in (spec | {"image_size": size}).items():
        program.model.metadata_props[key] = json.dumps(value)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths

    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".onnx-") as scratch:
        draft = Path(scratch) / path.name
        program.save(draft)
        with draft.open("r+b") as stream:
            stream.write(_checksum_entry(stream.read()))
        for batch in (1, 3):
            try:
                session = onnxruntime.InferenceSession(draft, providers=["CPUExecutionProvider"])
                (logits,) = session.run(None, {"images": images[:batch].numpy()})
            except Exception as error:  # onnxruntime's errors have no common class
                raise ValueError(f"{refusal}. onnxruntime says: {error}") from error
            gap = (torch.from_numpy(logits) - expected[:batch]).norm() / expected[:batch].norm()
            if not gap <= TOLERANCE:
                raise ValueError(f"{refusal}. Its logits in onnxruntime are off by {gap:.2%}")
        files = list(Path(scratch).iterdir())  # Past 2 GB the weights get a file of their own.
        for file in files:
            if file != draft and path.with_name(file.name).exists() and not path.exists():
                raise FileExistsError(f"{path.with_name(file.name)} exists; choose another name")
        for file in files:
            file.replace(path.with_name(file.name))
    return path


def _checksum_entry(content: bytes) -> bytes:
    """Bytes that, appended to an ONNX file, add the checksum of its `content` to its metadata."""
    from onnx import ModelProto

    entry = {"key": "sha256", "value": json.dumps(hashlib.sha256(content).hexdigest())}
    return ModelProto(metadata_props=[entry]).SerializeToString()


def _is_as_exported(path: Path) -> bool:
    """Whether a file is empty, or an export that nobody has changed since."""
    content, length = path.read_bytes(), len(_checksum_entry(b""))
    return not content or content[-length:] == _checksum_entry(content[:-length])
