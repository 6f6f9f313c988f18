"""Tiny random checkpoints, each with an oracle that others wrote or published."""

import json
import re
from dataclasses import dataclass, field

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import processors

from tests.support.checkpoints import VOCABULARY, edit_json
from tests.support.tokenizers import CHATML, byte_level

IMAGE = 400
_IMAGE_TOKENS = ("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
PARTS_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>{% endfor %}"
)
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_SIZES = {
    "hidden_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 80,
}
TEXT = TOKENS | _SIZES | {"max_position_embeddings": 256}
GROUPED = TEXT | {"num_key_value_heads": 2}
SLIDING = GROUPED | {"sliding_window": 21}
EXPERTS = GROUPED | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 48}


def randomize(name, tensor):
    """The usual start has zero biases, unit norms and flat attention, which would hide faults."""
    is_gain = re.search(r"norm|ln", name, re.IGNORECASE) and name.endswith("weight")
    is_unscaled_query = name.endswith("Attention.q.weight")  # T5 leaves the scaling to these.
    return tensor.normal_(1.0 if is_gain else 0.0, 0.03 if is_unscaled_query else 0.1)


def save_tokenizer(
    folder, has_images=False, is_framed=False, image_tokens=_IMAGE_TOKENS, placeholder="<image>"
):
    tokenizer = byte_level()
    if has_images:
        tokenizer.add_tokens([f"filler{n}" for n in range(IMAGE - tokenizer.get_vocab_size())])
        tokenizer.add_special_tokens(list(image_tokens))
    if is_framed:
        tokenizer.post_processor = processors.BertProcessing(("<|im_end|>", 2), ("<|im_start|>", 1))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "eos_token": "<|im_end|>",
        "chat_template": PARTS_TEMPLATE.replace("<image>", placeholder) if has_images else CHATML,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@dataclass(frozen=True)
class Known:
    """A family that transformers has."""

    model_type: str
    settings: dict = field(default_factory=dict)
    kind: str = "CausalLM"
    gguf: dict | None = None
    """Set to test llama.cpp's GGUF file of it too, after these changes to config.json."""
    ablations: dict = field(default_factory=dict)
    """By feature, changes to config.json that leave it out. Each must change the results."""
    full_size: bool = False
    """Whether the defaults of the config class are those of a real model."""
    processor: tuple[str, dict] | None = None
    """For a model that sees: the name of transformers' image processor, and its settings."""
    image_tokens: tuple[str, ...] = _IMAGE_TOKENS
    """The special tokens from the id `IMAGE` on."""
    placeholder: str = "<image>"
    """What the chat template writes for a picture."""

    def make(self, folder, **saving):
        torch.manual_seed(0)
        settings = json.loads(json.dumps(self.settings))
        config = transformers.AutoConfig.for_model(self.model_type, **settings)
        model = self.auto_class.from_config(config)
        for name, parameter in model.named_parameters():
            randomize(name, parameter.data)
        model.save_pretrained(folder, **saving)
        takes_images = self.kind == "ImageTextToText"
        save_tokenizer(folder, takes_images, self.is_pooled, self.image_tokens, self.placeholder)
        if takes_images:
            self.image_processor.save_pretrained(folder)
        return folder

    @property
    def is_pooled(self):
        return self.kind in ("", "SequenceClassification")

    def prepare_for_gguf(self, folder):
        edit_json(folder / "config.json", **self.gguf)

    @property
    def auto_class(self):
        return getattr(transformers, f"AutoModelFor{self.kind}" if self.kind else "AutoModel")

    @property
    def image_processor(self):
        name, settings = self.processor or _PROCESSORS[self.model_type]
        return getattr(transformers, name)(**settings)

    def load(self, folder):
        return self.auto_class.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )

    def oracle(self, folder):
        model = self.load(folder)
        return lambda tokens, **inputs: model(input_ids=torch.tensor([tokens]), **inputs).logits[0]


@dataclass(frozen=True)
class Published:
    """A family whose code comes with its checkpoints."""

    model_type: str
    equations: object
    settings: dict
    gguf: dict | None = None
    kind = "CausalLM"
    is_pooled = False
    ablations: dict = field(default_factory=dict)
    full_size = False
    prepare_for_gguf = Known.prepare_for_gguf

    @property
    def config(self):
        return self.settings | {"model_type": self.model_type}

    def make(self, folder):
        torch.manual_seed(0)
        tensors = {}
        self.equations(
            lambda name, *shape: tensors.setdefault(name, randomize(name, torch.empty(shape))),
            [0],
            self.config,
        )
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.config))
        save_tokenizer(folder)
        return folder

    def oracle(self, folder):
        tensors = load_file(folder / "model.safetensors")
        return lambda tokens: self.equations(
            lambda name, *shape: tensors[name], tokens, self.config
        )


_PROCESSORS = {
    "llava": ("CLIPImageProcessorPil", {"size": {"shortest_edge": 28}, "crop_size": 28}),
    "idefics3": (
        "Idefics3ImageProcessorPil",
        {"size": {"longest_edge": 56}, "max_image_size": {"longest_edge": 28}},
    ),
}
