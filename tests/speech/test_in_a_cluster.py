import openai
import pytest

from benchmarks.recordings import as_wav, spoken, word_errors
from tests.support.clusters import command, write_file
from tests.support.namespaces import isolated
from tests.support.recordings import ENGLISH
from tests.support.servers import Clients
from tokenmill.cluster.local_cluster import running_cluster
from tokenmill.loaders.sources.locate import locate


@pytest.mark.slow
def test_the_ingress_hands_a_recording_to_a_replica(tmp_path):
    entry = {"name": "speech", "model": str(locate("openai/whisper-tiny")), "quantization": "q8"}
    arguments = {"model": "speech", "file": as_wav(spoken(ENGLISH))}
    with isolated():
        try:
            url = command("deploy", write_file(tmp_path, entry), "--cpus", 2).stdout.strip()
            create = Clients(url).client.audio.transcriptions.create
            text = create(**arguments).text
            assert word_errors(ENGLISH, text) <= 2
            assert list(create(stream=True, **arguments))[-1].text == text
            with pytest.raises(openai.BadRequestError, match="file is not audio"):
                create(model="speech", file=b"Dear diary")
        finally:
            if left := running_cluster():
                left.stop()
