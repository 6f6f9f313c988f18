"""Makes sentence-transformers' models of tiny checkpoints."""

from itertools import pairwise

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Normalize,
    Pooling,
    Transformer,
)

from tests.support.checkpoints import edit_json


def with_pad_token(folder):
    edit_json(
        folder / "tokenizer_config.json",
        pad_token="<|im_end|>",
        tokenizer_class="PreTrainedTokenizerFast",
        chat_template=None,
    )
    return folder


def save_sentence_model(source, folder, mode, widths=()):
    """`widths` are those of dense layers like EmbeddingGemma's, from their first input on."""
    torch.manual_seed(0)
    dense = [
        Dense(*pair, bias=False, activation_function=torch.nn.Identity())
        for pair in pairwise(widths)
    ]
    modules = [Transformer(str(with_pad_token(source))), Pooling(96, mode), *dense, Normalize()]
    model = SentenceTransformer(modules=modules, device="cpu")
    model.save(str(folder), create_model_card=False)
    return model
