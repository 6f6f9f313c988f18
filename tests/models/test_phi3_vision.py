"""Phi-3 Vision, which transformers lacks, against its CLIP and Phi-3 joined as the paper says."""

import json
import math
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, processors
from torch.nn import functional

from tests.support.checkpoints import edit_json, edit_tensors, quiet_engine
from tests.support.families import FAMILIES
from tests.support.images import about
from tests.support.mlc import CHATML, write_shards
from tests.support.seeing import CONVERSATIONS, ask, scores
from tests.support.tiny_models import randomize
from tokenmill import BadRequestError
from tokenmill.loading.checkpoints import open_model
from tokenmill.quant.formats import FLOATS
from tokenmill.workbench.conversion import convert

_SIDE, _WIDTH, _CROPS, _BOS = 28, 24, 4, 1
_TOWER = {"hidden_size": _WIDTH, "intermediate_size": 32, "num_hidden_layers": 3}
_TOWER |= {"num_attention_heads": 2, "image_size": _SIDE, "patch_size": 7}
_PREFIX = "model.vision_embed_tokens."
_MLC_NAMES = {
    r"^model\.(?=vision)": "",
    r"img_projection\.0": "img_projection.linear_1",
    r"img_projection\.2": "img_projection.linear_2",
    r"^model\.embed_tokens": "model.embd",
    r"^model\.layers(\.\d+)\.input_layernorm": r"model.h\1.ln",
    r"^model\.layers(\.\d+)\.self_attn\.o_proj": r"model.h\1.mixer.out_proj",
    r"^model\.layers(\.\d+)\.self_attn": r"model.h\1.mixer",
    r"^model\.layers": "model.h",
}


class Oracle(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.img_processor = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**_TOWER))
        layers = torch.nn.Linear(4 * _WIDTH, 96), torch.nn.GELU(), torch.nn.Linear(96, 96)
        self.img_projection = torch.nn.Sequential(*layers)
        self.sub_GN = torch.nn.Parameter(torch.empty(1, 1, 1, 4 * _WIDTH))
        self.glb_GN = torch.nn.Parameter(torch.empty(1, 1, 4 * _WIDTH))
        for name, parameter in self.named_parameters():
            parameter.data = _in_bfloat16(randomize(name, parameter.data))

    def forward(self, picture):
        pixels = torch.from_numpy(np.array(_filling_crops(picture))) / 255
        colours = transformers.CLIPImageProcessorPil()
        pixels = (pixels - torch.tensor(colours.image_mean)) / torch.tensor(colours.image_std)
        whole = pixels.permute(2, 0, 1)[None]
        overview = functional.interpolate(whole, (_SIDE, _SIDE), mode="bicubic")
        return self.img_projection(
            torch.cat([self._rows(whole), self.glb_GN[0], self._rows(overview)])
        )

    def _rows(self, pixels):
        bands = [
            torch.cat([self._tokens(crop) for crop in band.split(_SIDE, dim=3)], dim=1)
            for band in pixels.split(_SIDE, dim=2)
        ]
        grid = torch.cat(bands)
        return torch.cat([grid, self.sub_GN[0].expand(len(grid), 1, -1)], dim=1).flatten(0, 1)

    def _tokens(self, crop):
        patches = self.img_processor(crop, output_hidden_states=True).hidden_states[-2][0, 1:]
        return patches.view(2, 2, 2, 2, _WIDTH).transpose(1, 2).flatten(2)


def _in_bfloat16(tensor):
    """As MLC's folders hold it."""
    return tensor.bfloat16().float()


def _filling_crops(picture):
    if picture.width < picture.height:
        wide = _filling_crops(picture.transpose(Image.Transpose.TRANSPOSE))
        return wide.transpose(Image.Transpose.TRANSPOSE)
    ratio, columns = picture.width / picture.height, _CROPS
    while columns * math.ceil(columns / ratio) > _CROPS:
        columns -= 1
    size = columns * _SIDE, int(columns * _SIDE / ratio)
    picture, missing = picture.resize(size, Image.Resampling.BILINEAR), -size[1] % _SIDE
    return ImageOps.expand(picture, (0, missing // 2, 0, missing - missing // 2), "white")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The folder, with the text model and the rest of its oracle."""
    twin = FAMILIES["phi3"].make(tmp_path_factory.mktemp("phi3"))
    edit_tensors(twin, lambda tensors: [own.copy_(_in_bfloat16(own)) for own in tensors.values()])
    folder, oracle = shutil.copytree(twin, twin.with_name("phi3_v")), Oracle().eval()
    tower = {
        _PREFIX + name.replace("img_processor.", "img_processor.vision_model."): tensor
        for name, tensor in oracle.state_dict().items()
    }
    save_file(load_file(twin / "model.safetensors") | tower, folder / "model.safetensors")
    settings = {"img_processor": {"image_dim_out": _WIDTH}, "vision_config": _TOWER}
    edit_json(folder / "config.json", model_type="phi3_v", sliding_window=None, **settings)
    edit_json(twin / "config.json", sliding_window=None)
    (folder / "preprocessor_config.json").write_text(json.dumps({"num_crops": _CROPS}))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    opening = tokenizer.id_to_token(_BOS)
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{opening} $A", special_tokens=[(opening, _BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ 'Q ' + m.content + '<|im_end|>' }}{% endfor %}"
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder, FAMILIES["phi3"].load(twin), oracle


@pytest.mark.parametrize("name", CONVERSATIONS)
@torch.no_grad()
def test_pictures_agree_with_the_oracle(model, name):
    (folder, text_model, oracle), parts = model, CONVERSATIONS[name]
    tokenizer, embed = (
        Tokenizer.from_file(str(folder / "tokenizer.json")),
        text_model.model.embed_tokens,
    )
    # A newline follows each picture, and each text between two begins with BOS.
    rows, text = [], "Q "
    for part in [*parts, "<|im_end|>", None]:
        if isinstance(part, str):
            text += part
            continue
        rows.append(embed(torch.tensor(tokenizer.encode(text).ids)))
        rows, text = rows if part is None else [*rows, oracle(part)], "\n"
    expected = text_model(inputs_embeds=torch.cat(rows)[None]).logits[0, -1].log_softmax(-1)

    with quiet_engine(folder, prefill_chunk_size=19) as engine:
        settings = {"max_tokens": 1, "logprobs": True, "top_logprobs": 8}
        reply = engine.chat.completions.create(messages=about(*parts), **settings)
    assert reply.usage.prompt_tokens == sum(map(len, rows))
    likeliest = [own.logprob for own in reply.choices[0].logprobs.content[0].top_logprobs]
    np.testing.assert_allclose(likeliest, expected.topk(8).values, atol=2e-3)


def _in_mlcs_layout(source, folder):
    arrays = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        for pattern, replacement in _MLC_NAMES.items():
            name = re.sub(pattern, replacement, name)
        arrays[name] = tensor.numpy()
    folder.mkdir()
    write_shards(folder, arrays, "tensor-cache.json")
    shutil.copy(source / "tokenizer.json", folder)
    template = {"roles": {"user": "Q ", "assistant": ""}, "seps": ["<|im_end|>"]}
    settings = {
        "model_type": "phi3_v",
        "quantization": "q0f32",
        "model_config": json.loads((source / "config.json").read_text()),
        "conv_template": template | {"stop_token_ids": CHATML["stop_token_ids"]},
    }
    (folder / "mlc-chat-config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize("kind", ["mlc", "converted.gguf"])
def test_other_containers_see_the_same(model, tmp_path, kind):
    folder, path = model[0], tmp_path / kind
    if kind == "mlc":
        _in_mlcs_layout(folder, path)
    else:
        convert(open_model(str(folder)), None, FLOATS["f32"], path)
    with quiet_engine(folder) as source, quiet_engine(path) as other:
        assert scores(ask(other, CONVERSATIONS["two"])) == scores(ask(source, CONVERSATIONS["two"]))


def test_without_the_towers_tensors_it_serves_text(model, tmp_path):
    """The published configs have no vision_config."""
    folder = shutil.copytree(model[0], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["vision_config"]
    (folder / "config.json").write_text(json.dumps(config))
    edit_tensors(folder, lambda tensors: [tensors.pop(n) for n in list(tensors) if _PREFIX in n])
    with quiet_engine(folder) as engine, quiet_engine(model[0]) as seeing:
        assert scores(ask(engine, ["a"])) == scores(ask(seeing, ["a"]))
        with pytest.raises(BadRequestError, match="no vision tower"):
            ask(engine, CONVERSATIONS["wide"])
