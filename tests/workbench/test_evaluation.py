import json

import pytest
import torch
import transformers

from tests.support.checkpoints import edit_json, edit_tensors, quiet_engine
from tests.support.commands import tokenmill
from tests.support.mlc import to_mlc
from tests.support.tokenizers import byte_fallback
from tokenmill import ConfigError


def measure(model, *flags):
    return json.loads(tokenmill("eval", model, *flags, "--json"))


def test_figures_equal_those_of_torch(tiny, tiny_copy, prose):
    edit_tensors(tiny_copy, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].mul_(1.5))
    with quiet_engine(tiny) as engine:
        windows = torch.tensor(engine.tokenizer.encode(prose.read_text())[:900]).reshape(3, 300)
    with torch.no_grad():
        models = map(transformers.AutoModelForCausalLM.from_pretrained, (tiny_copy, tiny))
        own, reference = (model(windows).logits[:, 150:-1].log_softmax(2) for model in models)
    result = measure(tiny_copy, "--against", tiny, prose, "--context", 300, "--windows", 3)
    expected = {
        "tokens": 3 * 149,
        "perplexity": (-own.gather(2, windows[:, 151:, None])).mean().exp().item(),
        "reference_perplexity": (-reference.gather(2, windows[:, 151:, None])).mean().exp().item(),
        "kl_divergence": (reference.exp() * (reference - own)).sum(2).mean().item(),
        "top_token_agreement": (own.argmax(2) == reference.argmax(2)).float().mean().item(),
    }
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=0.005)


def test_fewer_bits_stray_further(wide, prose):
    common = ("--against", wide, prose, "--windows", 2)
    options = [[], *(["-q", name] for name in ("q8", "q6", "q5", "q4"))]
    divergences = [measure(wide, *common, *flags)["kl_divergence"] for flags in options]
    assert divergences[0] == 0
    assert divergences == sorted(set(divergences))
    assert 0 < measure(wide, *common, "--kv-cache-dtype", "q8")["kl_divergence"] < divergences[2]
    assert divergences[2] < measure(wide, *common, "--kv-cache-dtype", "q4")["kl_divergence"]
    assert "Top-token agreement   100.00%" in tokenmill("eval", wide, *common)


def test_a_model_that_cuts_the_text_otherwise_gets_the_references_tokens(tiny, tiny_copy, prose):
    """Granite's GGUF files split digits first, and its folders do not."""
    path = tiny_copy / "tokenizer.json"
    split = {"type": "Split", "pattern": {"String": "e"}, "behavior": "Isolated", "invert": False}
    steps = [split, json.loads(path.read_text())["pre_tokenizer"]]
    edit_json(path, pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    assert measure(tiny_copy, "--against", tiny, prose, "--windows", 1)["kl_divergence"] == 0


def test_what_cannot_be_measured(tiny, tiny_copy, prose, tmp_path):
    byte_fallback().save(str(tiny_copy / "tokenizer.json"))
    with pytest.raises(ConfigError, match="different vocabularies"):
        measure(tiny_copy, "--against", tiny, prose)
    with pytest.raises(ConfigError, match="--context is 5000"):
        measure(tiny, prose, "--context", 5000)
    for content, message in ((" \n", "empty"), ("a", "only one token")):
        (tmp_path / "text").write_text(content)
        with pytest.raises(ConfigError, match=message):
            measure(tiny, tmp_path / "text")


def test_rows_that_pad_a_vocabulary_do_not_count(tiny, prose, tmp_path):
    to_mlc(tiny, tmp_path / "mlc", "q0f32", active_vocab_size=400)
    assert (
        measure(tmp_path / "mlc", prose, "--against", tiny)["kl_divergence"] < 1e-3
    )  # MLC stores bf16.
