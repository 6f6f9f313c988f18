"""Real git, a real S3 server on loopback, and other programs' caches."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import boto3
import fsspec
import pytest
from moto.server import ThreadedMotoServer

from tests.support.commands import tokenmill
from tests.support.faults import wait_until
from tests.support.mlc import to_mlc
from tests.support.peers import run
from tests.support.stored import answer
from tokenmill import ConfigError, ModelLoadError
from tokenmill.loaders.sources import names, remote
from tokenmill.loaders.sources.downloads import downloaded, without_secrets
from tokenmill.loaders.sources.git import is_git_url
from tokenmill.loaders.sources.hub_name import split_tag
from tokenmill.loaders.sources.locate import locate
from tokenmill.loaders.sources.selection import choose_gguf

GGUF_NAMES = [
    "m-Q4_K_M.gguf",
    "m.q4_0.gguf",
    "m-Q4_0_4_4.gguf",
    "m-BF16.gguf",
    "m-F16.gguf",
    "mmproj-F16.gguf",
]
GGUF_NAMES += [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
STUCK = """
import sys, time
from tokenmill.loaders.sources import locate, remote
remote._copy = lambda _, system, path, target: (target.write_text("half"), time.sleep(600))
locate.locate(sys.argv[1])
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def bucket(tiny, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    client = boto3.client("s3")
    client.create_bucket(Bucket="models")
    for path in tiny.iterdir():
        client.upload_file(path, "models", f"tiny/{path.name}")
    client.put_object(Bucket="models", Key="tiny/optimizer.pt", Body=b"unneeded")
    yield client
    server.stop()


@pytest.fixture
def repository(tiny_copy):
    def git(*arguments):
        run("git", "-c", "user.name=a", "-c", "user.email=a@example.org", *arguments, cwd=tiny_copy)

    git("init")
    git("add", ".")
    git("commit", "-m", "first")
    git("tag", "v1")
    (tiny_copy / "config.json").write_text("{}")
    git("commit", "-am", "second")
    return tiny_copy


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [(None, 0), ("q4_k_m", 0), ("Q4_0", 1), ("F16", 4), ("m-BF16.gguf", 3), ("Q8_0", 6)],
)
def test_a_tag_picks_one_file(tag, chosen):
    assert choose_gguf("source", GGUF_NAMES, tag) == GGUF_NAMES[chosen]


def test_a_tag_that_fits_none_or_several_lists_the_choices():
    with pytest.raises(ModelLoadError, match="no GGUF file for Q2_K.*m-BF16, m-F16, m-Q4_0_4_4"):
        choose_gguf("source", GGUF_NAMES, "Q2_K")
    with pytest.raises(
        ModelLoadError, match=r"several GGUF files for Q4_K_M.*a-Q4_K_M, b-Q4_K_M\."
    ):
        choose_gguf("source", ["a-Q4_K_M.gguf", "b-Q4_K_M.gguf", "c.gguf"], None)


@pytest.mark.parametrize("tag", [None, "Q4_K_M", "m-q4_k_m-00001-of-00002.gguf"])
def test_a_file_that_is_both_whole_and_split_counts_once(tag):
    names = ["m-q4_k_m.gguf", "m-q4_k_m-00001-of-00002.gguf", "m-q4_k_m-00002-of-00002.gguf"]
    assert choose_gguf("source", names, tag) == names[0]


def test_local_names(tmp_path):
    for name in GGUF_NAMES[:2]:
        (tmp_path / name).touch()
    assert locate(str(tmp_path)) == locate(f"file://{tmp_path}") == tmp_path / GGUF_NAMES[0]
    assert locate(f"{tmp_path}:Q4_0") == tmp_path / GGUF_NAMES[1]
    with pytest.raises(ModelLoadError, match="The file models/a.gguf does not exist"):
        locate("models/a.gguf")


def test_s3_folders_and_files(bucket, tiny, tmp_path):
    assert answer("s3://models/tiny") == answer(tiny)
    assert sorted(os.listdir(locate("s3://models/tiny"))) == sorted(os.listdir(tiny))
    tokenmill("convert", tiny, "-q", "f32", "-o", tmp_path / "a.gguf")
    bucket.upload_file(tmp_path / "a.gguf", "models", "files/a-F32.gguf")
    for url in ("s3://models/files/a-F32.gguf", "s3://models/files/:F32"):
        assert locate(url).read_bytes() == (tmp_path / "a.gguf").read_bytes()
    with pytest.raises(ModelLoadError, match="s3://models/other cannot be downloaded"):
        locate("s3://models/other")


def test_policies(bucket, monkeypatch):
    def under(policy, variable="MLC_DOWNLOAD_CACHE_POLICY"):
        monkeypatch.setenv(variable, policy)
        return locate("s3://models/tiny")

    with pytest.raises(
        ModelLoadError, match="not wholly in the cache, and MLC_DOWNLOAD.* is READONLY"
    ):
        under("READONLY")
    mark = under("ON") / "mark"
    mark.touch()
    assert under("ON") == under("READONLY") == mark.parent
    assert mark.exists()
    with pytest.raises(ModelLoadError, match="is not a local path"):
        under("OFF")
    assert under("REDO", "TOKENMILL_DOWNLOAD_POLICY") == mark.parent
    assert not mark.exists()
    with pytest.raises(ConfigError, match="TOKENMILL_DOWNLOAD_POLICY must be ON, OFF"):
        under("maybe", "TOKENMILL_DOWNLOAD_POLICY")


def test_one_download_at_a_time_and_a_clean_start_after_a_kill(
    bucket, tiny, home, caplog, monkeypatch
):
    copied, copy = [], remote._copy
    monkeypatch.setattr(remote, "_copy", lambda *arguments: copied.append(copy(*arguments)))
    with (
        subprocess.Popen([sys.executable, "-c", STUCK, "s3://models/tiny"]) as other,
        ThreadPoolExecutor() as pool,
    ):
        try:
            wait_until(lambda: any(home.glob("downloads/*/files/*")), 60)
            waiting = [pool.submit(locate, "s3://models/tiny") for _ in range(2)]
            wait_until(lambda: caplog.text.count("Waiting for another process") == 2)
            assert not copied
        finally:
            other.kill()
    assert answer(waiting[0].result()) == answer(waiting[1].result()) == answer(tiny)
    assert len(copied) == len(os.listdir(tiny))
    assert len(list(home.glob("downloads/*"))) == 1


def test_other_file_systems(tiny, tmp_path):
    archive = shutil.make_archive(tmp_path / "a", "zip", tiny.parent, tiny.name)
    assert answer(f"zip://{tiny.name}::file://{archive}") == answer(tiny)
    with pytest.raises(ModelLoadError, match="Protocol not known"):
        locate("nothing://a/b")
    with pytest.raises(ModelLoadError, match="is one file, so the tag :Q8_0"):
        locate("memory://a/b.gguf:Q8_0")


def test_git(repository, tiny):
    assert (locate(f"git+file://{repository}") / "config.json").read_text() == "{}"
    assert answer(f"git+file://{repository}@v1") == answer(tiny)
    with pytest.raises(ModelLoadError, match="cannot be cloned: .*couldn't find remote ref v2"):
        locate(f"git+file://{repository}@v2")
    shutil.rmtree(repository)
    assert answer(f"git+file://{repository}@v1") == answer(tiny)


def test_secrets_in_urls_are_not_shown():
    assert without_secrets("no https://a:b@host/m.gguf?key=1 here") == "no https://host/m.gguf here"


def test_mlcs_downloads_are_used_in_place(tiny, tmp_path, monkeypatch):
    own, shared = tmp_path / "mlc/model_weights/hf/org/name", tmp_path / "shared/hf/org/name"
    own.parent.mkdir(parents=True)
    to_mlc(tiny, own, "q0f16")
    monkeypatch.setenv("MLC_LLM_HOME", str(tmp_path / "mlc"))
    assert locate("HF://org/name") == own
    shutil.copytree(own, shared)
    monkeypatch.setenv("MLC_LLM_READONLY_WEIGHT_CACHE", str(tmp_path / "shared"))
    monkeypatch.setenv("MLC_DOWNLOAD_CACHE_POLICY", "REDO")
    assert locate("HF://org/name") == shared


def test_a_download_is_its_users_alone_from_the_first_byte():
    def download(folder):
        assert folder.parent.stat().st_mode & 0o077 == 0
        return folder

    umask = os.umask(0o022)
    try:
        model = downloaded("s3://private/model", None, download)
    finally:
        os.umask(umask)
    assert model.parent.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("host", ["ssh://git@host/", "https://user:token@host/", "git@host:"])
def test_the_user_in_a_git_url_is_not_taken_for_a_revision(repository, monkeypatch, host):
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    monkeypatch.setenv("GIT_CONFIG_COUNT", "1")
    monkeypatch.setenv("GIT_CONFIG_KEY_0", f"url.file://{repository}.insteadOf")
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", f"{host}model.git")
    assert (locate(f"{host}model.git") / "config.json").read_text() == "{}"
    assert (locate(f"{host}model.git@v1") / "config.json").read_text() != "{}"


def test_very_long_names_take_linear_time():
    """With patterns that backtrack, each of these would take hours."""
    repeats = 10**6
    assert without_secrets("://" * repeats) == "://" * repeats
    assert split_tag("org/" + ":a@" * repeats + "/name")[1] is None
    assert not is_git_url("https://" + ".git@" * repeats + "/name")
    with pytest.raises(ModelLoadError, match="may have 8192 characters"):
        names.find("org/name:" + "a" * repeats)
