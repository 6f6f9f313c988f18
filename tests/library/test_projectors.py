"""Which mmproj file belongs to a model, and how the library keeps it."""

import json
import shutil

import gguf
import pytest

from tests.support.commands import tokenmill
from tokenmill.catalog import library
from tokenmill.loaders.sources.projectors import choose_projector, projector_beside

UNSLOTH = ["mmproj-BF16", "mmproj-F16", "mmproj-F32", "g-3-4b-Q4_K_M", "g-3-4b-UD-IQ2_M"]
BOTH = ["mmproj-Smol-Q8_0", "mmproj-Smol-f16"]
FLAT = ["org_A-GGUF_mmproj-F16", "org_B-GGUF_mmproj-F16", "org_B-GGUF_b-Q8_0"]


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        ("g-3-4b-Q8_0", UNSLOTH, "mmproj-F16"),
        ("g-3-4b-BF16", UNSLOTH, "mmproj-BF16"),
        ("Q8_0/g-3-4b-Q8_0-00001-of-00002", UNSLOTH, "mmproj-F16"),
        ("Smol-Q4_K_M", BOTH, "mmproj-Smol-Q8_0"),
        ("Smol-f16", BOTH, "mmproj-Smol-f16"),
        ("Smol.i1-Q4_0", ["Smol.mmproj-f16", "Big.mmproj-f16", "Big.Q4_0"], "Smol.mmproj-f16"),
        ("gemma-3-4b-it-q4_0", ["mmproj-model-f16-4B"], "mmproj-model-f16-4B"),
        ("ggml-model-q4_k", ["mmproj-model-f16", "ggml-model-f16"], "mmproj-model-f16"),
        ("llava-int4", ["llava-f16", "llava-mmproj-f16"], "llava-mmproj-f16"),
        ("q-2b-thinking-Q4_0", ["mmproj-q-2b", "mmproj-q-2b-thinking"], "mmproj-q-2b-thinking"),
        ("org_A-GGUF_a-Q8_0", FLAT, "org_A-GGUF_mmproj-F16"),
        ("org_C-GGUF_c-Q8_0", FLAT, None),
        ("llama-Q4_0", UNSLOTH, None),
        ("llama-Q4_0", [*BOTH, "Smol-f16"], None),
        ("mine", ["mmproj-a", "mmproj-b"], None),
    ],
)
def test_names_tell_the_projector(model, others, expected):
    names = [f"{name}.gguf" for name in (model, *others)]
    assert choose_projector(names[0], names) == (expected and f"{expected}.gguf")


@pytest.fixture
def projector(user):
    writer = gguf.GGUFWriter(user / "eyes", "clip")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return user / "eyes"


def test_the_projector_is_pulled_counted_and_removed_with_its_last_model(hub, projector):
    files = hub.repositories["org/Tiny-GGUF"]
    files |= {"mmproj-F16.gguf": projector.read_bytes(), "mmproj-F32.gguf": bytes(99)}
    shown = json.loads(tokenmill("show", "org/Tiny-GGUF:F16", "--json"))
    assert shown["fit"]["asked"]["file_bytes"] == len(
        files["Tiny-F16.gguf"] + projector.read_bytes()
    )

    first, second = (library.pull(f"org/Tiny-GGUF:{tag}") for tag in ("Q4_K_M", "Q8_0"))
    fetched = projector_beside(second.path)
    assert fetched.read_bytes() == projector.read_bytes()
    assert hub.bytes_sent("mmproj-F32.gguf") == 0
    assert first.size == len(files["Tiny-Q4_K_M.gguf"] + projector.read_bytes())
    library.remove(first.name)
    assert fetched.exists()
    library.remove(second.name)
    assert not fetched.parents[2].exists()


def test_a_model_that_was_cached_without_its_projector_opens_as_it_is(hub, projector):
    hub.repositories["org/Tiny-GGUF"]["mmproj-F16.gguf"] = projector.read_bytes()
    pulled = library.pull("org/Tiny-GGUF:Q8_0")
    projector_beside(pulled.path).unlink()
    assert library.find("org/Tiny-GGUF:Q8_0").path == pulled.path


@pytest.mark.parametrize("is_beside", [False, True])
def test_a_created_model_keeps_its_projector(user, q4, projector, is_beside):
    (user / "mine").mkdir()
    shutil.copy(q4, user / "mine")
    shutil.copy(projector, user / "mine" / ("mmproj.gguf" if is_beside else "eyes"))
    (user / "mine/Modelfile").write_text("FROM eyes\n" * (not is_beside) + f"FROM {q4.name}")
    tokenmill("create", "seer", "-f", user / "mine/Modelfile")
    shutil.rmtree(user / "mine")
    model = library.copy("seer", "copied")
    library.remove("seer")
    kept = projector_beside(model.path) if is_beside else library.entry_for(model).mmproj
    assert (user / kept).read_bytes() == projector.read_bytes()
