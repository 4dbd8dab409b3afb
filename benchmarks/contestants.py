"""Each way of running a sample model, as a function of no arguments that returns its outputs."""

import warnings
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import frostfold
from sample_models import build

Run = Callable[[], Any]
NINE = "minilm bert-base distilgpt2 t5-encoder smollm2 dinov2-small wav2vec2 resnet-50 mobilenet-v2".split()
#: Lists of models that a benchmark takes by name.
SUITES = {
    "main": [*NINE, "resnet-18"],
    "batch": [f"{name},batch=8" for name in (*NINE, "resnet-18")],
    "dynamic": [f"minilm-dynamic,batch={batch},length={length}" for batch, length in ((1, 9), (2, 70), (8, 512))],
    "others": "seeded-unet efficientnet swin whisper-encoder detr convnext regnet segformer mobilevit vit-base".split(),
}


class Flat(torch.nn.Module):
    """Tracers want tensors in and tensors out."""

    def __init__(self, module: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.module, self.names = module, names

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(tree_leaves(self.module(**dict(zip(self.names, inputs, strict=True)))))


class Entry:
    """One model at one size. Its files are kept in `folder`, and made only if they are not there."""

    def __init__(self, name: str, sizes: dict[str, int], folder: Path) -> None:
        self.sample = build(name, **sizes)
        self.inputs = self.sample.inputs
        self._stem = folder / "-".join([name, *(f"{key}{size}" for key, size in sizes.items())])

    @cached_property
    def exported(self) -> Path:
        path = self._stem.with_suffix(".pt2")
        if not path.exists():
            torch.export.save(self.sample.export(), path)
        return path

    @cached_property
    def onnx(self) -> Path:
        path = self._stem.with_suffix(".onnx")
        if not path.exists():
            try:
                torch.onnx.export(self.sample.export(), f=path, verbose=False)
            except torch.onnx.OnnxExporterError:  # as for T5 and Swin, which the older, tracing exporter takes
                names, inputs = list(self.inputs), tuple(self.inputs.values())
                torch.onnx.export(Flat(self.sample.module, names).eval(), inputs, path, input_names=names, dynamo=False)
        return path

    def _optimized(self, target: str) -> Path:
        path = self._stem.with_suffix(f".{target}.pt2")
        if not path.exists():
            frostfold.optimize(self.exported, path, target=target, weights="embedded", verify=False)
        return path

    @cached_property
    def by_default(self) -> Path:
        return self._optimized("portable")

    def original(self) -> Run:
        return partial(torch.export.load(self.exported).module(), **self.inputs)

    def portable(self) -> Run:
        return partial(torch.export.load(self.by_default).module(), **self.inputs)

    def cpu_stock(self) -> Run:
        return partial(torch.export.load(self._optimized("cpu")).module(), **self.inputs)

    def engine(self) -> Run:
        return partial(frostfold.load(self.by_default), **self.inputs)

    def jit(self) -> Run:
        inputs = tuple(self.inputs.values())
        with warnings.catch_warnings(action="ignore"):
            traced = torch.jit.trace(Flat(self.sample.module, list(self.inputs)).eval(), inputs, check_trace=False)
            return partial(torch.jit.optimize_for_inference(traced), *inputs)

    def inductor(self) -> Run:
        torch.compiler.reset()
        run = partial(torch.compile(torch.export.load(self.exported).module(check_guards=False)), **self.inputs)
        run()
        return run

    def onnxruntime(self) -> Run:
        return partial(onnxruntime_on(self.onnx), self.inputs)

    def openvino(self) -> Run:
        # Its default on a processor with bf16 is to compute in bf16.
        return partial(openvino_on(self.onnx, "f32"), self.inputs)


def onnxruntime_on(path: Path) -> Callable[[dict[str, Any]], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    return lambda inputs: session.run(None, {name: inputs[name].numpy() for name in names})


def openvino_on(path: Path, precision: str) -> Callable[[dict[str, Any]], Any]:
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }
    model = openvino.Core().compile_model(path, "CPU", settings)
    request, names = model.create_infer_request(), [given.any_name for given in model.inputs]
    return lambda inputs: request.infer(
        {name: inputs[name].numpy() for name in names}, share_inputs=True, share_outputs=True
    ).to_tuple()


LABELS = {
    "original": "original",
    "engine": "frostfold.load",
    "portable": "default file in stock torch",
    "cpu_stock": "--target cpu in stock torch",
    "jit": "jit optimize_for_inference",
    "inductor": "Inductor freezing",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
}
