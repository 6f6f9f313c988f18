import json
import os
import zlib

import numpy as np
import pytest

from tests.support.checkpoints import HELLO, edit_json, quiet_engine
from tests.support.executors import load_executor, logits_in_chunks, relative_error
from tests.support.mlc import CHATML, to_mlc, turing_order, write_shards
from tests.support.stored import answer, assert_refused, assert_runs_as_stored, loaded_weights
from tokenmill import ModelLoadError
from tokenmill.loaders.arrays import ArrayCatalog
from tokenmill.loaders.mlc.layouts import MlcLayout
from tokenmill.loaders.mlc.shards import read_index
from tokenmill.loaders.mlc.store import SCHEMES, MlcStore
from tokenmill.loaders.tokenizers.folder import read_vocabulary
from tokenmill.quant.recipes import RECIPES

CONFIG = "mlc-chat-config.json"
TALK = [
    {"role": "user", "content": "U1"},
    {"role": "assistant", "content": "<think>a</think>\n\nA1"},
    {"role": "user", "content": "U2 {system_message}"},
]


@pytest.fixture
def folder(tiny, tmp_path):
    to_mlc(tiny, tmp_path / "mlc", "q4f16_1")
    return tmp_path / "mlc"


def stored_tensor(folder, scheme, arrays, shape):
    write_shards(folder, arrays, "index")
    shards = read_index(folder / "index")
    catalog = ArrayCatalog(folder, "", [array for shard in shards for array in shard.arrays])
    return MlcStore(catalog, MlcLayout(), shards, scheme, {}).tensor("a.weight", shape)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_schemes(wide, tmp_path, scheme):
    index = "ndarray-cache.json" if scheme.endswith("0") else "tensor-cache.json"
    assert_runs_as_stored(tmp_path, to_mlc(wide, tmp_path, scheme, index))


def test_other_families_and_their_settings(wide_qwen, tmp_path):
    to_mlc(wide_qwen, tmp_path, "q0f16")
    own, source = (
        logits_in_chunks(load_executor(p), list(range(60))) for p in (tmp_path, wide_qwen)
    )
    assert relative_error(own, source) < 0.005


@pytest.mark.parametrize(
    ("scheme", "word", "scale", "values"),
    [
        ("q4f32_1", 0x76543210, 0.5, [-3.5, -3, -2.5, -2, -1.5, -1, -0.5, 0]),
        ("q4f32_1", 0xF, 1.5, [12, *[-10.5] * 7]),
        ("q3f16_1", 0x111AC688, 1, [-3, -2, -1, 0, 1, 2, 3, -3, -2, -1]),
    ],
)
def test_worked_values(tmp_path, scheme, word, scale, values):
    arrays = {"a.q_weight": np.uint32([[word, 0, 0, 0]]), "a.q_scale": np.float32([[scale]])}
    tensor = stored_tensor(tmp_path, scheme, arrays, (1, len(values)))
    assert tensor.read(0, 1).dequantize().tolist() == [values]


def test_faster_transformers_order(tmp_path):
    """The checksum is that of FasterTransformer's own preprocessor, for Ampere."""
    outputs, inputs = np.mgrid[:64, :128]
    codes = (inputs * inputs // 3 + 5 * outputs) % 15 - 7
    codes[:, 0] = 7
    packed = turing_order(codes)
    assert zlib.crc32(packed.tobytes()) == 0xF646EC87
    arrays = {"a.q_weight": packed, "a.q_scale": np.ones((1, 64), np.float16)}
    tensor = stored_tensor(tmp_path, "q4f16_ft", arrays, codes.shape)
    np.testing.assert_array_equal(tensor.read(5, 63).dequantize(), codes[5:63])


def test_voltas_order_is_refused(tmp_path):
    packed = np.full((64, 32), 0x88, np.uint8)
    packed[0] = 0xFF  # Every output's largest weight is its first, and Volta's rows are inputs.
    arrays = {"a.q_weight": packed.view(np.int8), "a.q_scale": np.ones((1, 64), np.float16)}
    with pytest.raises(ModelLoadError, match="not in the order of Turing"):
        stored_tensor(tmp_path, "q4f16_ft", arrays, (64, 64)).read(0, 64)


def test_rwkvs_packed_tokenizer(tmp_path):
    tokens = dict(enumerate([*(bytes([byte]) for byte in range(256)), b"ab", b"abc"], 1))
    (tmp_path / "tokenizer_model").write_bytes(pytest.importorskip("msgpack").packb(tokens))
    assert read_vocabulary(tmp_path).tokenizer.encode("abcab\n").ids == [258, 257, 11]
    os.truncate(tmp_path / "tokenizer_model", 900)
    with pytest.raises(ModelLoadError, match="tokenizer_model is damaged"):
        read_vocabulary(tmp_path)


@pytest.mark.parametrize(
    ("changes", "messages", "expected"),
    [
        (
            {},
            [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}],
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n",
        ),
        (
            {"system_template": "[{system_message}{function_string}]", "seps": [" ", '"é🙂\\']}
            | {
                "roles": {"user": "Q", "assistant": "A"},
                "role_content_sep": ":",
                "role_empty_sep": "?",
            }
            | {"add_role_after_system_message": False, "system_prefix_token_ids": [1]},
            TALK,
            '<|im_start|>[Be brief.]U1 A:<think>a</think>\n\nA1"é🙂\\Q:U2 {system_message} A?',
        ),
        (
            {"system_template": "", "roles": {"user": "Q", "assistant": "A"}, "seps": ["|"]}
            | {"role_templates": {"user": "({user_message})"}, "strip_reasoning_in_history": True}
            | {
                "messages": [["user", "P"], ["assistant", "R"]],
                "add_role_after_system_message": False,
            },
            TALK,
            "Q\n(P)|A\nR|Q\n(U1)|A\nA1|Q\n(U2 {system_message})|A\n",
        ),
    ],
)
def test_conversation_templates(folder, changes, messages, expected):
    edit_json(folder / CONFIG, conv_template=CHATML | changes)
    with quiet_engine(folder) as engine:
        assert engine.tokenizer.decode(engine.conv_template.encode(messages), False) == expected


def test_the_templates_stops_join_those_of_a_request(folder):
    options = {"prompt": "Hello", "temperature": 0, "max_tokens": 40, "stop": "never"}
    with quiet_engine(folder) as engine:
        whole = engine.completions.create(**options).choices[0].text
    stop = next(character for character in whole[5:] if character.isalpha())
    edit_json(folder / CONFIG, conv_template=CHATML | {"stop_str": [stop]})
    with quiet_engine(folder) as engine:
        assert engine.completions.create(**options).choices[0].text == whole.partition(stop)[0]


def test_sampling_defaults_and_the_active_vocabulary(folder):
    edit_json(folder / CONFIG, active_vocab_size=300, temperature=0)
    assert len(loaded_weights(folder)["lm_head.weight"]) == 300
    with quiet_engine(folder) as engine:
        first, second = engine.completions.create(prompt=[5], n=2, max_tokens=9).choices
        assert (first.text, engine.max_input_sequence_length) == (second.text, 512)


def test_a_folders_own_scheme_changes_nothing(wide, tmp_path, caplog):
    to_mlc(wide, tmp_path, "q4f32_1")
    assert answer(tmp_path, quantization="q4f32_1") == answer(tmp_path)
    assert not caplog.text


@pytest.mark.parametrize("scheme", SCHEMES)
def test_scheme_names_quantize_other_models(tiny, scheme):
    own, source = loaded_weights(tiny, scheme), loaded_weights(tiny)
    errors = {name: np.linalg.norm(own[name] - w) / np.linalg.norm(w) for name, w in source.items()}
    limit = {"q0": 0.003, "q3": 0.2, "q4": 0.1}.get(scheme[:2], 0.06)
    assert scheme == "q0f32" or limit / 30 < max(errors.values()) < limit
    assert scheme == "q0f32" or (errors["lm_head.weight"] == 0) == (
        RECIPES[scheme].vocabulary is None
    )


def test_bad_shards_are_named(folder):
    shard = folder / "params_shard_1.bin"
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    assert_refused(folder, "params_shard_1.bin is damaged.*checksum.*Download it again")
    os.truncate(shard, 100)
    assert_refused(folder, "params_shard_1.bin is damaged or cut short .it has 100 bytes")
    shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(folder, "params_shard_1.bin is a Git LFS pointer")
    shard.unlink()
    assert_refused(folder, "params_shard_1.bin is missing")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda shard: shard["records"][0].update(byteOffset=2**62), "lies beyond the end"),
        (lambda shard: shard["records"][0].update(byteOffset=-1), "-1 is no count"),
        (lambda shard: shard["records"][0].update(shape=[2**40, 2**40]), "do not fit its shape"),
        (lambda shard: shard["records"].pop(), "lacks the tensor"),
        (lambda shard: shard.update(dataPath="../a.bin"), "outside the model's folder"),
    ],
)
def test_bad_indexes(folder, edit, message):
    index = json.loads((folder / "tensor-cache.json").read_text())
    edit(index["records"][0])
    edit_json(folder / "tensor-cache.json", **index)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization": "q2f16"}, "the quantization 'q2f16' is not supported"),
        ({"quantization": "q4f16_0"}, "q_weight has the shape"),
        ({"conv_template": "llama-2"}, "conv_template: .*gen_config"),
        ({"model_type": "bloom"}, "model_type 'bloom' is not supported"),
    ],
)
def test_bad_settings(folder, changes, message):
    edit_json(folder / CONFIG, **changes)
    assert_refused(folder, message)


def test_files_saved_on_windows(folder):
    expected = answer(folder)
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=1)
        path.write_text(text, "utf-8-sig", newline="\r\n")
    with quiet_engine(folder) as engine:
        options = {"messages": HELLO, "temperature": 0, "max_tokens": 8, "logprobs": True}
        assert engine.chat.completions.create(**options).choices == expected
