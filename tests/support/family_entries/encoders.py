"""Encoders after BERT."""

from tokenizers import Tokenizer, processors

from tests.support.checkpoints import edit_tensors
from tests.support.tiny_models import SLIDING, TEXT, Known

_CLASSES = "SequenceClassification"
# The published config's keys, which llama.cpp's converter reads.
NOMIC_AS_PUBLISHED = {
    "n_embd": 96,
    "n_layer": 2,
    "n_head": 4,
    "n_inner": 80,
    "n_positions": 8192,
    "layer_norm_epsilon": 1e-12,
    "activation_function": "swiglu",
    "max_trained_positions": 2048,
    "rotary_emb_base": 1000,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_scale_base": None,
    **dict.fromkeys(("causal", "prenorm", "rotary_emb_interleaved", "use_rms_norm"), False),
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "parallel_block"), False),
    **dict.fromkeys(("scale_attn_weights", "dense_seq_output", "fused_bias_fc"), True),
}


class _MpNet(Known):
    def make(self, folder, **saving):
        """MPNet's padding is always token 1, so that cannot start its texts."""
        path = str(super().make(folder, **saving) / "tokenizer.json")
        tokenizer = Tokenizer.from_file(path)
        tokenizer.post_processor = processors.BertProcessing(*[("<|im_end|>", 2)] * 2)
        tokenizer.save(path)
        return folder


class _EmbeddingGemma(Known):
    def make(self, folder, **saving):
        """Gemma adds 1 to its norms. Gains of 2 in six layers would magnify any rounding."""

        def lower_gains(tensors):
            tensors |= {name: own - 1 for name, own in tensors.items() if "norm" in name}

        edit_tensors(super().make(folder, **saving), lower_gains)
        return folder


def _ropes(full, sliding):
    thetas = {"full_attention": full, "sliding_attention": sliding}
    ropes = {kind: {"rope_type": "default", "rope_theta": theta} for kind, theta in thetas.items()}
    return {"rope_parameters": ropes}


_MODERN = TEXT | {"num_hidden_layers": 3, "local_attention": 14, "global_attn_every_n_layers": 2}
_MODERN |= {"cls_token_id": 1, "sep_token_id": 2, **_ropes(5000.0, 20.0)}
_GEMMA = SLIDING | {"use_bidirectional_attention": True, "sliding_window": 14, "head_dim": 32}
_GEMMA |= {"query_pre_attn_scalar": 32, "sliding_window_pattern": 6, "num_hidden_layers": 6}
_MPNET = TEXT | {"pad_token_id": 1}

ENTRIES = {
    "nomic_bert": Known(
        "nomic_bert",
        TEXT,
        "",
        gguf=NOMIC_AS_PUBLISHED,
        ablations={"rope": {"rope_parameters": {"rope_type": "default", "rope_theta": 2.0}}},
        full_size=True,
    ),
    "modernbert": Known(
        "modernbert",
        _MODERN,
        "",
        gguf={},
        ablations={
            "window": {"local_attention": 512},
            "the window's last token": {"local_attention": 12},
            "the sliding layers' RoPE": _ropes(5000.0, 5000.0),
        },
        full_size=True,
    ),
    "modernbert classes": Known(
        "modernbert",
        _MODERN | {"num_labels": 3, "classifier_pooling": "mean", "classifier_activation": "silu"},
        _CLASSES,
        gguf={"classifier_activation": "gelu"},  # The converter leaves another one out.
        ablations={"mean pooling": {"classifier_pooling": "cls"}},
    ),
    "embeddinggemma": _EmbeddingGemma(
        "gemma3_text",
        _GEMMA,
        "",
        gguf={},
        ablations={"window": {"sliding_window": 512}, "the window's half": {"sliding_window": 28}},
    ),
    "mpnet": _MpNet("mpnet", _MPNET, ""),
    "mpnet classes": _MpNet("mpnet", _MPNET | {"num_labels": 3}, _CLASSES),
}
