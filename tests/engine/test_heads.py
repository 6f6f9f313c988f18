"""Draft models and heads, against plain torch."""

import json
from collections import deque

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy

from tests.invariance.test_speculation import record_texts
from tests.support.checkpoints import edit_json, edit_tensors, make_checkpoint, quiet_engine
from tests.support.faults import core_of
from tests.support.heads import KINDS, Eagle, Medusa
from tests.support.servers import running_server
from tokenmill import ConfigError, ModelLoadError
from tokenmill.engine.speculation.drafter import Guess
from tokenmill.loaders.sources import selection
from tokenmill.scheduler.draft_pages import settle_draft
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.step_plan import StepPlan, Work

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Its three layers for EAGLE-3 all differ."""
    return make_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=8, spread=0.1)


def load(folder):
    torch.manual_seed(1)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def record_drafts(engine):
    """Fills a mapping from the known tokens and a node's path to the guesses that followed."""
    drafter, drafts = core_of(engine)._speculator.drafters[-1], {}
    real_guess = drafter.guess

    def guess(nodes, width):
        guesses = real_guess(nodes, width)
        for node, own in zip(nodes, guesses, strict=True):
            if own:
                drafts[tuple(node.sequence.tokens), tuple(node.guessed_tokens())] = own
        return guesses

    drafter.guess = guess
    return drafts


def assert_drafts_agree(drafts, chances_after, width):
    """Each guess has the chance that torch gives it, and none is likelier. Ties may flip."""
    for (tokens, path), guesses in drafts.items():
        with torch.no_grad():
            chances = chances_after(list(tokens), list(path))
        confidences = [guess.confidence for guess in guesses]
        assert confidences == pytest.approx([chances[g.token].item() for g in guesses], rel=0.04)
        assert confidences == pytest.approx(chances.topk(width).values.tolist(), rel=0.04)
    assert len(drafts) >= 25 * width


def complete_with_shared_prefixes(engine):
    """The first is too long to catch up with at once, and the others start from its pages."""
    text = list(range(5, 205))
    engine.completions.create(prompt=text, max_tokens=10, **GREEDY)
    engine.completions.create(prompt=[[*text[:70], 9], text[:37]], max_tokens=16, **GREEDY)


def accept_later_branches(engine, texts):
    """Makes the true token each node's last guess, so that the drafter goes on from other pages."""
    drafter = core_of(engine)._speculator.drafters[-1]
    real_guess = drafter.guess

    def with_truth(node, guesses):
        known = node.sequence.tokens
        text = next(text for text in texts.values() if text[: len(known)] == known)
        truth = text[node.position + 1]
        if len(guesses) < 2 or truth in [guess.token for guess in guesses]:
            return guesses
        return [*guesses[:-1], Guess(truth, 0)]

    drafter.guess = lambda nodes, width: list(map(with_truth, nodes, real_guess(nodes, width)))


@pytest.fixture(scope="module")
def texts(deep):
    with quiet_engine(deep, speculative_mode="disable") as engine:
        texts = record_texts(engine)
        complete_with_shared_prefixes(engine)
    return texts


def alone(drafter, kind):
    """In the mode `auto`, lookup would draft where a random model repeats itself."""
    mode = {"small": "small_draft", "eagle3": "eagle"}.get(kind, kind)
    return {"additional_models": [drafter], "speculative_mode": mode}


def drafts_of(deep, texts, source, width, device="cpu"):
    options = source | {"spec_draft_length": 3, "spec_tree_width": width}
    with quiet_engine(deep, device=device, **options) as engine:
        drafts = record_drafts(engine)
        accept_later_branches(engine, texts)
        complete_with_shared_prefixes(engine)
        assert width == 1 or engine.metrics()["accepted_draft_tokens_sum"] > 20
    return drafts


@pytest.mark.parametrize("device", ["cpu", pytest.param("reference", marks=pytest.mark.slow)])
@pytest.mark.parametrize("width", [pytest.param(1, marks=pytest.mark.slow), 2])
@pytest.mark.parametrize("kind", KINDS)
def test_a_head_drafts_what_plain_torch_does(deep, texts, tmp_path, kind, width, device):
    head = KINDS[kind](load(deep)).scrambled()
    drafts = drafts_of(deep, texts, alone(head.save(tmp_path), kind), width, device)
    assert_drafts_agree(drafts, head.chances_after, width)


@pytest.mark.parametrize("width", [1, 2])
def test_a_small_model_drafts_what_transformers_does(deep, texts, tiny, width):
    model = load(tiny)

    def chances_after(tokens, path):
        return model(torch.tensor([tokens + path])).logits[0, -1].softmax(-1)

    assert_drafts_agree(drafts_of(deep, texts, alone(tiny, "small"), width), chances_after, width)


def run_overlapping_steps(engine, in_flight):
    """Two sequences take turns, and each step is drafted before the one ahead of it has run."""
    core, pending = core_of(engine), deque()
    scheduler, speculator = Scheduler(core.scheduler.limits), core._speculator
    sequences = [Sequence(list(range(first, first + 11)), b"", 10) for first in (5, 50)]
    for sequence in sequences:
        scheduler.add(sequence)

    def finish(plan, drafts):
        (work,), batch = plan.work, plan.batch()
        core._executor.forward(batch)
        speculator.drafters[-1].observe(batch)
        scheduler.commit(plan)
        # The path with the highest tokens is taken as right. It is often a later branch.
        path = max((node.guessed_tokens() for node in work.draft), default=[])
        work.sequence.tokens += [*path, 7]
        settle_draft(scheduler.groups, work, len(path))
        scheduler.commit(StepPlan([Work(work.sequence, work.end, work.end + len(path), range(0))]))
        speculator.observe(plan, drafts, 1.0)

    for sequence in sequences * 10:
        plan = scheduler.plan()
        plan.work = [work for work in plan.work if work.sequence is sequence]
        pending.append((plan, speculator.draft(plan, scheduler, lambda work: 2 * (work.start > 0))))
        if len(pending) == in_flight:
            finish(*pending.popleft())
    while pending:
        finish(*pending.popleft())
    scheduler.check()


@pytest.mark.parametrize("kind", ["small", "eagle", "medusa"])
def test_steps_in_flight_change_no_guess(deep, tiny, tmp_path, kind):
    drafter = tiny if kind == "small" else KINDS[kind](load(deep)).scrambled().save(tmp_path)
    options = alone(drafter, kind) | {"spec_draft_length": 2, "spec_tree_width": 2}
    recorded = []
    for in_flight in (1, 2):
        with quiet_engine(deep, **options) as engine:
            recorded.append(record_drafts(engine))
            run_overlapping_steps(engine, in_flight)
    assert len(recorded[0]) == 2 * 9 * 3
    assert recorded[1] == recorded[0]


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3", "gpt2"])
def test_a_model_agrees_with_itself_as_the_draft(family_folder, family):
    folder = family_folder(family)
    with quiet_engine(folder, **alone(folder, "small"), spec_draft_length=4) as engine:
        engine.completions.create(prompt=list(range(5, 15)), max_tokens=120, **GREEDY)
        metrics = engine.metrics()
    assert metrics["draft_tokens_sum"] > 80
    # Under a window alone, the draft catches up without the pages that were just given back.
    assert metrics["draft_acceptance_rate"] >= (0.9 if family == "mistral" else 1)


def eagle_loss(head, tokens):
    states = head.states(tokens)
    return cross_entropy(head(tokens[:, 1:-1], states[:, :-2])[1][0], tokens[0, 2:])


def medusa_loss(head, tokens):
    states = head.target_states(tokens)[-1][0]
    pairs = enumerate(head.medusa_head, 2)
    return sum(cross_entropy(own(states[:-ahead]), tokens[0, ahead:]) for ahead, own in pairs)


@pytest.mark.parametrize(
    ("kind", "loss", "length"), [(Eagle, eagle_loss, 1), (Medusa, medusa_loss, 3)]
)
@pytest.mark.slow
def test_the_drafts_of_a_fitted_head_are_accepted(tiny, tmp_path, kind, loss, length):
    target, prompt = load(tiny), [5, 6, 7, 8]
    tokens = target.generate(
        torch.tensor([prompt]), max_new_tokens=60, do_sample=False, eos_token_id=None
    )
    head = kind(target)
    optimizer = torch.optim.Adam([p for p in head.parameters() if p.requires_grad], 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        loss(head, tokens).backward()
        optimizer.step()
    options = {"additional_models": [head.save(tmp_path)], "spec_draft_length": length}
    with quiet_engine(tiny, speculative_mode=kind.__name__.lower(), **options) as engine:
        reply = engine.completions.create(prompt=prompt, max_tokens=60, **GREEDY)
        assert reply.choices[0].text == engine.tokenizer.decode(tokens[0, 4:].tolist())
        assert engine.metrics()["draft_acceptance_rate"] > 0.9


def test_medusa_as_its_authors_save_it(tiny, tmp_path):
    Medusa(load(tiny)).save(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    bare = {name.removeprefix("medusa_head."): tensor for name, tensor in tensors.items()}
    save_file(bare, tmp_path / "medusa_lm_head.safetensors")
    (tmp_path / "model.safetensors").unlink()
    with quiet_engine(tiny, additional_models=[tmp_path], spec_draft_length=5) as engine:
        drafts = record_drafts(engine)
        engine.completions.create(prompt=[5], max_tokens=9, **GREEDY)
    assert {len(path) for _, path in drafts} == {0, 1, 2}


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_for_another_width_is_refused(deep, tmp_path, kind):
    other = make_checkpoint(tmp_path / "other", hidden_size=48)
    head = KINDS[kind](load(other)).save(tmp_path / "head")
    with pytest.raises(ModelLoadError, match=r"hidden_size is 48|has the shape \(48, 48\)"):
        quiet_engine(deep, additional_models=[head])


def test_faulty_heads_are_refused(tiny, deep, tmp_path):
    head = KINDS["eagle3"](load(deep)).save(tmp_path)
    with pytest.raises(ConfigError, match="is for 'eagle'"):
        quiet_engine(deep, additional_models=[head], speculative_mode="medusa")
    with pytest.raises(ModelLoadError, match="is a draft head"):
        quiet_engine(head)
    with pytest.raises(ModelLoadError, match="reads layer 2"):
        quiet_engine(tiny, additional_models=[head])
    edit_tensors(head, lambda tensors: tensors["d2t"].add_(400))
    with pytest.raises(ModelLoadError, match="d2t leads outside"):
        quiet_engine(deep, additional_models=[head])
    edit_json(head / "config.json", vocab_size=500)
    with pytest.raises(ModelLoadError, match="vocab_size is 500"):
        quiet_engine(deep, additional_models=[head])


def test_a_draft_model_with_another_vocabulary_is_refused(tiny, tiny_copy, smol_folder):
    with pytest.raises(ModelLoadError, match="another vocabulary: it has 49152 tokens"):
        quiet_engine(tiny, additional_models=[smol_folder])
    tokenizer = json.loads((tiny_copy / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (tiny_copy / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ModelLoadError, match="another vocabulary: its token .* is 'b', not 'a'"):
        quiet_engine(tiny, additional_models=[tiny_copy])


def test_a_head_is_downloaded_without_a_tokenizer(tiny, tmp_path):
    head, fetched = Eagle(load(tiny)).save(tmp_path), []
    names = ["README.md", "config.json", "model.safetensors", "pytorch_model.bin"]
    assert selection.gather("org/head", names, None, head, fetched.append) == head
    assert fetched == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("flag", "width", "drafted"), [("--draft-model", 1, 6), ("--additional-models", 2, 28)]
)
def test_a_server_takes_a_draft_model(tiny, flag, width, drafted):
    overrides = f"spec_draft_length=3;spec_tree_width={width}"
    with running_server(tiny, flag, tiny, "--overrides", overrides) as server:
        server.http.post("/v1/completions", json={"prompt": [5], "max_tokens": 9, **GREEDY})
        assert "speculation small_draft" in server.log
        assert server.metric("tokenmill_accepted_draft_tokens_total") == 6
        assert server.metric("tokenmill_draft_tokens_total") == drafted
