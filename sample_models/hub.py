"""Real models, by name, from huggingface.co. Needs `transformers`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from sample_models.sample import Builder, Sample, randomize_norms

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def pretrained(kind: str, name: str, **config: Any) -> Any:
    import transformers

    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, **config)


def untrained(kind: str, config_kind: str, **config: Any) -> Any:
    import transformers

    return randomize_norms(getattr(transformers, kind)(getattr(transformers, config_kind)(**config)))


def tokens(batch: int, length: int) -> dict[str, Tensor]:
    ids = torch.randint(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def encoder(kind: str, name: str, *, length: int, batch: int = 1) -> Sample:
    return Sample(pretrained(kind, name), tokens(batch, length))


def decoder(name: str, *, length: int, batch: int = 1) -> Sample:
    model = pretrained("AutoModelForCausalLM", name, use_cache=False)
    return Sample(model, {"input_ids": tokens(batch, length)["input_ids"]})


def vision(kind: str, name: str, *, batch: int = 1) -> Sample:
    return Sample(pretrained(kind, name), {"pixel_values": torch.randn(batch, 3, 224, 224)})


def seeded_vision(kind: str, config_kind: str, *, batch: int = 1, **config: Any) -> Sample:
    model = untrained(kind, config_kind, **config)
    for conv in model.modules():
        # The default initialisation shrinks activations layer by layer, into denormals.
        if isinstance(conv, nn.Conv2d):
            nn.init.kaiming_normal_(conv.weight, nonlinearity="linear")
    return Sample(model, {"pixel_values": torch.randn(batch, 3, 224, 224)})


def efficientnet(batch: int = 1) -> Sample:
    """B0. Its own pooling has a window larger than the image, which OpenVINO refuses."""
    config: Any = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 224}
    sample = seeded_vision("EfficientNetForImageClassification", "EfficientNetConfig", batch=batch, **config)
    sample.module.set_submodule("efficientnet.pooler", nn.AdaptiveAvgPool2d(1))
    return sample


def minilm_dynamic(batch: int = 2, length: int = 32) -> Sample:
    example = tokens(2, 32)
    sizes = {0: Dim("batch", max=64), 1: Dim("length", max=512)}
    return Sample(pretrained("AutoModel", MINILM), tokens(batch, length), dict.fromkeys(example, sizes), example)


def wav2vec2(batch: int = 1) -> Sample:
    return Sample(
        pretrained("AutoModelForCTC", "facebook/wav2vec2-base-960h"), {"input_values": torch.randn(batch, 16000)}
    )


def whisper_encoder(batch: int = 1) -> Sample:
    model = pretrained("WhisperModel", "openai/whisper-tiny").encoder
    return Sample(model, {"input_features": torch.randn(batch, 80, 3000)})


def detr(batch: int = 1) -> Sample:
    """DETR with its hand-written frozen batch norms. Seeded: the checkpoint's backbone needs timm."""
    import transformers

    backbone = transformers.ResNetConfig(out_features=["stage4"])
    model = untrained("DetrForObjectDetection", "DetrConfig", backbone_config=backbone)
    for name, buffer in model.named_buffers():
        if name.endswith("running_var"):
            buffer.uniform_(1.5, 2.5)
        elif name.endswith("running_mean"):
            buffer.normal_(0, 0.1)
    return Sample(model, {"pixel_values": torch.randn(batch, 3, 224, 224)})


class Adapter(nn.Module):
    """An unmerged LoRA or DoRA layer, computed the way PEFT computes it."""

    def __init__(self, base: nn.Linear, *, dora: bool, rank: int = 8) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        self.scaling = 0.1
        self.magnitude = nn.Parameter(base.weight.detach().norm(dim=1) * 1.05) if dora else None

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.base(x)
        update: Tensor = self.up(self.down(x))
        if self.magnitude is None:
            return result + update * self.scaling
        delta = self.up(self.down(torch.eye(self.down.in_features, device=x.device))).T
        gain: Tensor = (self.magnitude / (self.base.weight + self.scaling * delta).norm(dim=1).detach()).view(1, -1)
        return result + ((gain - 1) * (result - self.base.bias) + gain * update * self.scaling)


def adapted_minilm(*, dora: bool, batch: int = 1) -> Sample:
    model = pretrained("AutoModel", MINILM)
    for parent in list(model.encoder.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, Adapter(child, dora=dora))
    return Sample(model, tokens(batch, 32))


HUB: dict[str, Builder] = {
    "minilm": partial(encoder, "AutoModel", MINILM, length=32),
    "minilm-dynamic": minilm_dynamic,
    "minilm-lora": partial(adapted_minilm, dora=False),
    "minilm-dora": partial(adapted_minilm, dora=True),
    "bert-base": partial(encoder, "AutoModel", "google-bert/bert-base-uncased", length=128),
    "distilbert-sst2": partial(
        encoder,
        "AutoModelForSequenceClassification",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        length=64,
    ),
    "t5-encoder": partial(encoder, "T5EncoderModel", "google-t5/t5-small", length=64),
    "distilgpt2": partial(decoder, "distilbert/distilgpt2", length=32),
    "gpt2": partial(decoder, "openai-community/gpt2", length=32),
    "roberta-base": partial(encoder, "AutoModel", "FacebookAI/roberta-base", length=128),
    "smollm2": partial(decoder, "HuggingFaceTB/SmolLM2-135M", length=16),
    "dinov2-small": partial(vision, "AutoModel", "facebook/dinov2-small"),
    "vit-base": partial(vision, "AutoModelForImageClassification", "google/vit-base-patch16-224"),
    "resnet-50": partial(vision, "AutoModelForImageClassification", "microsoft/resnet-50"),
    "resnet-18": partial(
        seeded_vision,
        "ResNetForImageClassification",
        "ResNetConfig",
        layer_type="basic",
        depths=[2, 2, 2, 2],
        hidden_sizes=[64, 128, 256, 512],
        num_labels=1000,
    ),
    "wav2vec2": wav2vec2,
    "whisper-encoder": whisper_encoder,
    "mobilenet-v2": partial(seeded_vision, "MobileNetV2ForImageClassification", "MobileNetV2Config", num_labels=1000),
    "convnext": partial(seeded_vision, "ConvNextForImageClassification", "ConvNextConfig", layer_scale_init_value=0.1),
    "regnet": partial(seeded_vision, "RegNetForImageClassification", "RegNetConfig"),
    "swin": partial(seeded_vision, "SwinForImageClassification", "SwinConfig"),
    "efficientnet": efficientnet,
    "segformer": partial(seeded_vision, "SegformerForSemanticSegmentation", "SegformerConfig", num_labels=150),
    "mobilevit": partial(seeded_vision, "MobileViTForImageClassification", "MobileViTConfig"),
    "detr": detr,
}
