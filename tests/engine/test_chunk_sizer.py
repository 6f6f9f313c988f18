from tokenmill.engine.chunk_sizer import ChunkSizer


def test_chunks_follow_the_measured_cost():
    chunk_sizer = ChunkSizer()
    chunk_sizer.observe(rows=128, seconds=0.25)
    assert chunk_sizer.chunk_tokens(others_stream=False) == 512
    assert chunk_sizer.chunk_tokens(others_stream=True) == 76
    chunk_sizer.observe(rows=1, seconds=0.01)  # A lone token is bound by memory, and says nothing.
    assert chunk_sizer.chunk_tokens(others_stream=True) == 76
    chunk_sizer.observe(rows=64, seconds=60)
    assert chunk_sizer.chunk_tokens(others_stream=True) == 8
