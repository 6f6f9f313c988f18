from tokenmill.engine.pacer import Pacer


def test_chunks_follow_the_measured_cost():
    pacer = Pacer()
    pacer.observe(rows=128, seconds=0.25)
    assert pacer.chunk_tokens(others_stream=False) == 512
    assert pacer.chunk_tokens(others_stream=True) == 76
    pacer.observe(rows=1, seconds=0.01)  # A lone token is bound by memory, and says nothing.
    assert pacer.chunk_tokens(others_stream=True) == 76
    pacer.observe(rows=64, seconds=60)
    assert pacer.chunk_tokens(others_stream=True) == 8
