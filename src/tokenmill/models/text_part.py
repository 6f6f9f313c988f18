"""Where checkpoints with a vision or audio tower keep their text model."""

TEXT_ALIASES = {
    r"^language_model\.lm_head\.": "lm_head.",
    r"^(model\.)?language_model\.(model\.)?": "model.",
}
"""For `Naming.aliases`: from the names of transformers 4 and 5 to those of a plain decoder."""
