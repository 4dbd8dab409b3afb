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


def saved(build, folder):
    torch.manual_seed(0)
    model, processor = build()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model.eval(), processor
