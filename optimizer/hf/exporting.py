"""`frostfold.hf.export`"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers.exporters import DynamoConfig, DynamoExporter, ExportedModel
from transformers.exporters.utils import patch_attribute
from transformers.integrations import sdpa_attention

from frostfold.api.export import naming_the_line
from frostfold.common.errors import InputRejected, UnusableInput, VerificationFailed, first_line
from frostfold.common.options import StrPath, require_choice
from frostfold.files import folders
from frostfold.hf.examples import Batch, example_batches
from frostfold.hf.loading import load, model_class
from frostfold.hf.stages import Stage, StepNames, stages_of

#: The relative L2 error between the model and its export. Both run torch's own kernels, in float32.
_TOLERANCE = 1e-3


def export(
    source: StrPath, output: StrPath, *, task: str | None = None, progress: Callable[[str], None] = lambda step: None
) -> list[Path]:
    """Export a model of the hub or of a local folder in float32, with its tokenizer or processor. Returns the files.

    `task` is one of `transformers.pipeline`. Without it, the model gets the head that it was saved with.
    """
    folder = Path(output)
    folders.require_writable(folder, Path(source) if Path(source).is_dir() else None)
    progress("Reading")
    model, processor = _pretrained(str(source), task)
    progress("Exporting")
    with torch.no_grad(), naming_the_line():
        batches = example_batches(model, processor)
        components = {name: _traced(stage) for name, stage in stages_of(model, batches).items()}
    generation_config = model.generation_config if model.can_generate() else None
    model.config.architectures = [type(model).__name__]
    with folders.staged_folder(folder) as drafts:
        ExportedModel(components, DynamoExporter.export_format, model.config, generation_config).save_pretrained(drafts)
        processor.save_pretrained(drafts)
        del components
        progress("Verifying")
        _verify(model, load(drafts, engine="torch"), batches)
        files = folders.visible_files(drafts)
    return [folder / name for name in files]


def _pretrained(source: str, task: str | None) -> tuple[Any, Any]:
    """Code from the model's repository is never run."""
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        saved_as = (config.architectures or [None])[0]
        loader = model_class(saved_as, "Choose a head with --task.") if task is None else _loader_for(task, config)
        model = loader.from_pretrained(source, dtype=torch.float32, trust_remote_code=False)
        return model.eval(), _processor_class(model).from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError, RuntimeError) as error:
        raise UnusableInput(f"Cannot load {source}: {' '.join(str(error).split())[:400]}") from error


def _processor_class(model: Any) -> Any:
    """The processor of a model for sound insists on a tokenizer, which only one that writes text has."""
    writes_text = model.can_generate() or type(model).__name__.endswith("ForCTC")
    is_for_sound = model.main_input_name in ("input_values", "input_features")
    return transformers.AutoFeatureExtractor if is_for_sound and not writes_text else transformers.AutoProcessor


def _loader_for(task: str, config: Any) -> Any:
    from transformers.pipelines import PIPELINE_REGISTRY

    require_choice("--task", task, PIPELINE_REGISTRY.get_supported_tasks())
    for auto_class in PIPELINE_REGISTRY.check_task(task)[1]["pt"]:
        if type(config) in auto_class._model_mapping:
            return auto_class
    raise UnusableInput(f"--task: transformers has no {config.model_type} model for {task}.")


def _traced(stage: Stage) -> Any:
    config = DynamoConfig(dynamic=True, dynamic_shapes=stage.dynamic_shapes)
    # Under a mask, transformers would copy the whole cache once for each head that shares it.
    with patch_attribute(sdpa_attention, "use_gqa_in_sdpa", lambda _: lambda *_, **__: True):
        return DynamoExporter().export(stage.module, stage.inputs, config).components["model"]


def _verify(model: Any, exported: Any, batches: Sequence[Batch]) -> None:
    """On sizes that the export has not seen, since tracing follows only the example's way through the model."""
    for batch in batches[1:]:
        shapes = ", ".join(f"{name} of {list(tensor.shape)}" for name, tensor in batch.items())
        failure = f"The export was not written, since on {shapes}"
        try:
            with torch.no_grad():
                pairs = list(zip(_answers(model, batch), _answers(exported, batch), strict=True))
        except (InputRejected, RuntimeError, IndexError) as error:
            raise VerificationFailed(f"{failure} it fails: {first_line(error)}") from error
        for expected, actual in pairs:
            if expected.shape != actual.shape or not _is_close(expected, actual):
                raise VerificationFailed(f"{failure} it disagrees with the model.")


def _is_close(expected: Tensor, actual: Tensor) -> bool:
    differs = (expected != actual) & ~(expected.isnan() & actual.isnan())
    distance = (expected.double() - actual.double())[differs].norm()
    return bool(distance <= _TOLERANCE * expected.double()[expected.isfinite()].norm())


def _answers(model: Any, batch: Batch) -> Iterator[Tensor]:
    """A decoder reads a prompt of one token, or of several, and then goes on from its cache."""
    if not model.can_generate():
        outputs = {name: value for name, value in model(**batch).items() if name != "cache"}
        yield from (leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor))
        return
    names, rows = StepNames.of(model.config), len(next(iter(batch.values())))
    # `generate` leaves out a mask that hides nothing.
    given = {name: tensor for name, tensor in batch.items() if name != "attention_mask" or not tensor.all()}
    context, cache = given if model.config.is_encoder_decoder else {}, None
    for count in (rows, 1, 2):
        ids = torch.arange(4, 4 + rows * count).view(rows, count)
        output = model(**context, **{names.ids: ids}, cache=cache, use_cache=True)
        cache = output.cache
        yield output.logits
