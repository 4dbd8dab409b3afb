"""Tiny seeded transformers models, each saved as a folder with its tokenizer or processor."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = (
    "<pad> </s> <unk> the frost came early that year and by morning each fold in hills was white so were sheep".split()
)
TEXT = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}


def tokenizer(**options):
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>", **options)


def decoder():
    """With shared heads, and a window that is shorter than what the tests generate."""
    config = transformers.MistralConfig(**TEXT, **SIZES, num_key_value_heads=2, sliding_window=6, initializer_range=0.3)
    return transformers.MistralForCausalLM(config), tokenizer(padding_side="left")


def translator():
    config = transformers.T5Config(**TEXT, d_model=32, d_kv=8, d_ff=48, num_layers=1, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config), tokenizer()


def tagger():
    config = transformers.BertConfig(**TEXT, **SIZES, num_labels=3, initializer_range=0.3)
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.BertForTokenClassification(config), tokenizer(model_input_names=names)


def _causal(kind, **config):
    settings = transformers.AutoConfig.for_model(kind, **TEXT, **config, initializer_range=0.3)
    return transformers.AutoModelForCausalLM.from_config(settings), tokenizer(padding_side="left")


def bloom():
    """Positions come from its mask, and it attends with plain products."""
    return _causal("bloom", hidden_size=32, n_layer=2, n_head=2)


def gemma():
    """A sliding layer, and then a full one."""
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
    return _causal("gemma3_text", **SIZES | layers, num_key_value_heads=1, head_dim=16)


def experts():
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 16}
    return _causal("qwen3_moe", **SIZES, **sizes, num_key_value_heads=2)


def deepseek():
    """Its keys and values have different sizes."""
    heads = {"qk_rope_head_dim": 8, "qk_nope_head_dim": 24, "v_head_dim": 16, "num_key_value_heads": 4}
    return _causal("deepseek_v3", **SIZES, **heads, kv_lora_rank=16, q_lora_rank=16)


def _both_sides(**sizes):
    return {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}


SEQ2SEQ = {"d_model": 32, "init_std": 0.3, **_both_sides(layers=1, attention_heads=2, ffn_dim=48)}


def bart():
    config = transformers.BartConfig(**TEXT, **SEQ2SEQ, max_position_embeddings=64, decoder_start_token_id=1)
    return transformers.BartForConditionalGeneration(config), tokenizer()


def whisper():
    sizes = {"num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 32}
    config = transformers.WhisperConfig(
        **TEXT, **SEQ2SEQ, **sizes, decoder_start_token_id=2, begin_suppress_tokens=None
    )
    words = transformers.WhisperTokenizer(vocab={word: number for number, word in enumerate(WORDS)}, merges=[])
    sounds = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    return transformers.WhisperForConditionalGeneration(config), transformers.WhisperProcessor(sounds, words)


_RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}


def resnet():
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**_RESNET, num_labels=5))
    return model, transformers.ConvNextImageProcessor(size={"shortest_edge": 32})


def detr():
    backbone = transformers.ResNetConfig(**_RESNET, out_features=["stage2"])
    config = transformers.DetrConfig(**SEQ2SEQ, backbone_config=backbone, num_queries=5, num_labels=3)
    pictures = transformers.DetrImageProcessor(size={"shortest_edge": 48, "longest_edge": 96})
    return transformers.DetrForObjectDetection(config), pictures


def swin():
    config = transformers.SwinConfig(image_size=32, embed_dim=16, depths=[2, 1], num_heads=[1, 2], window_size=4)
    return transformers.SwinForImageClassification(config), transformers.ViTImageProcessor(size=32)


def saved(build, folder):
    torch.manual_seed(0)
    model, processor = build()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model.eval(), processor
