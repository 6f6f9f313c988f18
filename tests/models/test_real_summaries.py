"""bart-large-cnn's summaries, whose generation config asks for a search of four beams."""

import pytest
import transformers

from tests.support.checkpoints import quiet_engine

BART = "facebook/bart-large-cnn"
# Made-up news.
ARTICLES = [
    "The town council voted on Tuesday to close the old river bridge to cars for eighteen months, "
    "after engineers found that two of its five piers had sunk by several centimetres. The bridge, "
    "built in 1891, carries about 14,000 vehicles a day. Buses will be sent over the ring road, "
    "which adds a quarter of an hour to most journeys. Shop owners on the east bank said that the "
    "closure could cost them a third of their trade, and asked for lower rents until it ends. The "
    "repair is expected to cost 12 million euros, of which the region will pay half. A ferry for "
    "people and bicycles will run free of charge from March. The council had also considered a new "
    "bridge, but rejected the plan because it would have taken six years and cost four times as "
    "much. Work begins after the spring floods.",
    "Researchers have found that honeybees in cities make more honey than those on farmland, "
    "according to a study of 600 hives over four summers. City hives gave 31 kilograms a year on "
    "average, and country hives 22. The team believes that parks and gardens offer flowers from "
    "early spring to late autumn, while fields of one crop bloom for only a few weeks. City bees "
    "also flew shorter distances and lost fewer colonies in winter. But the authors warn that the "
    "fashion for rooftop hives has a cost. Where there were more than ten hives to a square "
    "kilometre, the number of wild bees fell by almost half, since they compete for the same "
    "flowers. The study recommends that cities limit new hives and sow more meadows, and that "
    "farmers be paid to plant hedges and strips of wild flowers.",
    "A storm with winds of up to 150 kilometres an hour crossed the northern coast overnight and "
    "left 200,000 homes without power. Nobody was killed, but nine people were hurt by falling "
    "branches. All trains north of the capital were cancelled, and two airports closed until noon. "
    "The coast guard rescued the crew of a fishing boat whose engine had failed in waves of eight "
    "metres. The grid operator said that most homes would have power again by Friday, but that "
    "some islands may wait a week because repair crews cannot reach them. Schools in three "
    "districts will stay shut tomorrow. Forecasters expect a second, weaker storm at the weekend, "
    "and have warned of floods, since the ground is already soaked after the wettest November in "
    "forty years. Insurers put the damage at no less than 80 million euros.",
]


@pytest.mark.slow
def test_summaries_equal_those_of_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(BART)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(BART)
    outputs = [model.generate(**tokenizer(text, return_tensors="pt"))[0] for text in ARTICLES]
    expected = tokenizer.batch_decode(outputs, skip_special_tokens=True)
    with quiet_engine(BART) as engine:
        searched = engine.completions.create(prompt=ARTICLES).choices
        greedy = engine.completions.create(prompt=ARTICLES, num_beams=1, temperature=0).choices
    assert [choice.text for choice in searched] == expected
    assert [choice.text for choice in greedy] != expected
