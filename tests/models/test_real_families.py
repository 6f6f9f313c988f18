"""Real weights of the other kinds of model, beside transformers and sentence-transformers."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support.checkpoints import quiet_engine
from tests.support.images import about

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ARTICLE = (
    "The tower is 324 metres tall, about the same height as an 81-storey building, and the tallest "
    "structure in Paris. It was built for the fair of 1889, and millions climb it every year."
)
SENTENCES = ["A cat sits on the mat.", "", "Ça va très bien, 你好!", ARTICLE, ARTICLE * 4]
GREEDY = {"do_sample": False, "num_beams": 1}


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("openai-community/gpt2", "The history of the bicycle begins"),
        ("google-t5/t5-small", "translate English to German: The house is wonderful."),
        ("google/flan-t5-small", f"Summarize: {ARTICLE}"),
        ("facebook/bart-large-cnn", ARTICLE),
    ],
    ids=lambda value: value[:24],
)
@pytest.mark.slow
def test_greedy_completions(name, prompt):
    has_source = "gpt2" not in name
    kind = transformers.AutoModelForSeq2SeqLM if has_source else transformers.AutoModelForCausalLM
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), kind.from_pretrained(name)
    inputs = tokenizer(prompt, return_tensors="pt")
    forced = int("bart" in name)
    output = model.generate(**inputs, max_new_tokens=24 + forced, **GREEDY)[
        0, 1 if has_source else inputs.input_ids.shape[1] :
    ]
    with quiet_engine(name) as engine:
        reply = engine.completions.create(prompt=prompt, temperature=0, max_tokens=24)
        stream = engine.completions.create(prompt=prompt, temperature=0, max_tokens=24, stream=True)
        assert "".join(chunk.choices[0].text for chunk in stream) == reply.choices[0].text
    assert reply.choices[0].text == tokenizer.decode(output, skip_special_tokens=True)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        inputs.input_ids.shape[1],
        len(output) - forced,
    )


@pytest.mark.parametrize(("quantization", "least"), [(None, 0.999999), ("q8", 0.999)])
def test_embeddings(quantization, least):
    texts = [*SENTENCES, ARTICLE * 9, "Read more about that in the next section."]
    expected = SentenceTransformer(MINILM).encode(texts)
    with quiet_engine(MINILM, quantization=quantization) as engine:
        reply = engine.embeddings.create(input=texts, truncate=True)
    assert (np.array([row.embedding for row in reply.data]) * expected).sum(axis=1).min() > least


def test_reranking():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How tall is the tower in Paris?"
    documents = [*SENTENCES[:1], *SENTENCES[2:], ARTICLE * 15]
    expected = CrossEncoder(name).predict([(query, document) for document in documents])
    with quiet_engine(name) as engine:
        results = engine.rerank(query, documents, truncate=True, raw_scores=True).results
    assert [result.index for result in results] == np.argsort(-expected).tolist()
    assert [result.relevance_score for result in results] == pytest.approx(
        sorted(expected)[::-1], abs=0.005
    )


@pytest.mark.slow
def test_classification():
    name, texts = (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        ["A dull film.", *SENTENCES],
    )
    expected = transformers.pipeline("text-classification", name)(texts)
    with quiet_engine(name) as engine:
        data = engine.classify(texts).data
    assert [row.label for row in data] == [row["label"] for row in expected]
    assert [max(row.probs) for row in data] == pytest.approx(
        [row["score"] for row in expected], abs=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("detail", ["low", "high"])
def test_smolvlm(detail):
    name, picture = "HuggingFaceTB/SmolVLM-256M-Instruct", Image.new("RGB", (900, 200), "white")
    ImageDraw.Draw(picture).ellipse((380, 30, 520, 170), "red")
    question = "Describe the shape and its colour."
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(
        name, do_image_splitting=detail == "high"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=64)
    inputs = processor(
        text=f"<|im_start|>User:<image>{question}<end_of_utterance>\nAssistant:",
        images=[picture],
        return_tensors="pt",
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    output = model.generate(**inputs, max_new_tokens=16, do_sample=False)[
        0, inputs.input_ids.shape[1] :
    ]
    messages = about(picture, question, detail=detail)
    with quiet_engine(name) as engine:
        assert engine.conv_template.encode(messages) == inputs.input_ids[0].tolist()
        text = (
            engine.chat.completions.create(messages=messages, temperature=0, max_tokens=16)
            .choices[0]
            .message.content
        )
    assert text == tokenizer.decode(output, skip_special_tokens=True)
    assert "circle" in text.lower()
