"""The manifest, as Ray's own schema and autoscaler read it."""

import re
from pathlib import Path

import pytest
import tomllib
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.serve.schema import ServeDeploySchema

from tests.support.checkpoints import SMOL
from tests.support.clusters import write_file
from tests.support.commands import tokenmill
from tests.support.kubernetes import container_of, environment_of, manifest_of
from tokenmill import ConfigError
from tokenmill.catalog.reading import entry_of
from tokenmill.cluster import apps, deployments, ingress
from tokenmill.cluster.kubernetes import pods
from tokenmill.cluster.kubernetes.worker_memory import MOST_INFERRED_TOKENS, needs_of
from tokenmill.loading.load import prepare_model
from tokenmill.loading.sizing import MemoryQuota
from tokenmill.server.middleware.guards import BrowserGuard
from tokenmill.server.settings import ServerSettings

STAGES = {"pipeline_parallel_stages": 2}
RANKS = {"num_workers": 4, "engine": STAGES | {"tensor_parallel_shards": 2}}
ENTRIES = {
    "small": {"cpus": 2, "autoscaling": {"min_replicas": 0, "max_replicas": 3}},
    "twin": {"cpus": 2, "replicas": 2, "aliases": ["n", "1e3"]},
    "pools": {"gpus": 1, "prefill": {"cpus": 3, "memory": "2GiB", "replicas": 2}},
    "spread": RANKS | {"gpus": 1, "placement_strategy": "STRICT_SPREAD"},
    "packed": RANKS | {"gpus": 1, "placement_strategy": "STRICT_PACK"},
    "shared": {"gpus": 0.5, "cpus": 0.5, "replicas": 3, "resources": {"fast:1": 0.001}},
}


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    common = {"model": "org/name", "memory": "8GiB"}
    entries = [common | {"name": name} | own for name, own in ENTRIES.items()]
    return manifest_of(tmp_path_factory.mktemp("manifest"), entries, "--image", "own:1")


@pytest.fixture
def service(documents):
    return documents["RayService"]


def groups_of(service):
    cluster = service["rayClusterConfig"]
    return {"head": cluster["headGroupSpec"]} | {
        group["groupName"]: group for group in cluster["workerGroupSpecs"]
    }


def test_each_pool_fits_the_pods_of_exactly_one_group(service):
    resource = {"metadata": {"name": "a", "namespace": "b"}, "spec": service["rayClusterConfig"]}
    kinds = _derive_autoscaling_config_from_ray_cr(resource)["available_node_types"]
    found = {}
    for application in yaml.safe_load(service["serveConfigV2"])["applications"][1:]:
        entry, pool = entry_of(application["args"]["entry"]), application["args"]["pool"]
        needs = entry.pools[pool].worker_resources.items()
        room = {
            name: min(kind["resources"].get(key, 0) // amount for key, amount in needs)
            for name, kind in kinds.items()
        }
        (name,) = filter(room.get, room)
        group = groups_of(service)[name]
        gpus = container_of(group)["resources"]["limits"].get("nvidia.com/gpu")
        found[entry.name, pool] = (room[name], group["replicas"], gpus)
    # Workers in a pod, pods at the start, and a pod's GPUs.
    assert found == {
        ("small", "decode"): (1, 3, None),
        ("twin", "decode"): (1, 3, None),
        ("pools", "decode"): (1, 1, "1"),
        ("pools", "prefill"): (1, 2, "1"),
        ("spread", "decode"): (1, 4, "1"),
        ("packed", "decode"): (4, 1, "4"),
        ("shared", "decode"): (2, 2, "1"),
    }


def test_ray_accepts_the_serve_config_and_builds_its_applications(service):
    config = ServeDeploySchema.model_validate(yaml.safe_load(service["serveConfigV2"]))
    assert len(config.applications) == 8
    for application in config.applications:
        module, builder = application.import_path.split(":")
        assert module == apps.__name__
        assert getattr(apps, builder)(application.args)._bound_deployment.user_config["config"]


def test_the_ingress_needs_a_key_from_the_secret_or_the_flag(service, tmp_path, monkeypatch):
    def settings_of(service):
        return ingress._settings(
            yaml.safe_load(service["serveConfigV2"])["applications"][0]["args"]
        )

    with pytest.raises(ConfigError, match="With no API key"):
        settings_of(service)
    entry = {"model": "org/name", "memory": "8GiB"}
    assert settings_of(manifest_of(tmp_path, [entry], "--allow-no-key")["RayService"]).allow_no_key
    monkeypatch.setenv("TOKENMILL_API_KEYS", "ann=first,bob=second\n")
    assert settings_of(service).named_keys == {"ann": "first", "bob": "second"}


def test_text_stays_text_for_gos_yaml(service):
    assert re.search(r"- 'n'\s+- '1e3'", service["serveConfigV2"])


def test_every_pod_has_the_image_the_secret_the_volume_and_the_policy(documents, service):
    selector = documents["NetworkPolicy"]["podSelector"]["matchLabels"]
    for group in groups_of(service).values():
        assert container_of(group)["image"] == "own:1"
        assert environment_of(group, {"HF_TOKEN": "secret"})["HF_TOKEN"] == "secret"
        assert group["template"]["metadata"]["labels"] == selector
        (volume,) = group["template"]["spec"]["volumes"]
        assert volume["persistentVolumeClaim"]["claimName"] == "tokenmill-models"


def test_requests_have_the_time_to_finish(service):
    assert service["rayClusterDeletionDelaySeconds"] == deployments.SECONDS_TO_DRAIN
    for name, group in groups_of(service).items():
        drain = int(environment_of(group, {})["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert group["template"]["spec"]["terminationGracePeriodSeconds"] > drain
        assert name == "head" or drain > deployments.SECONDS_TO_DRAIN


def test_the_ray_version_is_the_oldest_that_the_extra_allows(service):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (ray,) = project["optional-dependencies"]["cluster"]
    assert f">={service['rayClusterConfig']['rayVersion'].removesuffix('.0')}," in ray


@pytest.mark.parametrize(
    ("host", "is_allowed"),
    [
        ("tokenmill-head-svc:8080", True),
        ("tokenmill-head-svc.team.svc.cluster.local:8080", True),
        ("tokenmill-serve-svc.team", True),
        ("tokenmill-serve-svc.team.svc.cluster.local.", True),
        ("tokenmill-serve-svc.example", False),
        ("tokenmill-serve-svc.team.svc.example", False),
    ],
)
def test_the_head_answers_to_its_services_names(service, monkeypatch, host, is_allowed):
    hosts = environment_of(groups_of(service)["head"], {})["TOKENMILL_ALLOW_HOSTS"]
    monkeypatch.setenv("TOKENMILL_ALLOW_HOSTS", hosts)
    assert BrowserGuard(None, ServerSettings())._is_own(host) is is_allowed


@pytest.mark.parametrize("port", [8000, 8080])
def test_the_port_is_the_ingresss_alone(tmp_path, tiny, port):
    service = manifest_of(tmp_path, [str(tiny)], "--port", port)["RayService"]
    head = groups_of(service)["head"]
    named = [one["name"] for one in container_of(head)["ports"] if one["containerPort"] == port]
    assert named == ["serve"]
    assert head["rayStartParams"]["metrics-export-port"] != str(port)
    assert yaml.safe_load(service["serveConfigV2"])["proxy_location"] == "Disabled"


@pytest.mark.parametrize(
    ("entry", "flags", "message"),
    [
        ({}, ["--port", 8265], "Ray uses the port 8265"),
        ({}, ["--port", 12000], "Ray uses the port 12000"),
        ({}, ["--port", 80], "1024 or more"),
        ({}, ["--host", "127.0.0.1"], "--host must be 0.0.0.0"),
        ({}, ["--api-keys", "ann=first"], "the keys come from the secret"),
        ({}, ["--storage", "1kB"], "larger --storage"),
        ({}, ["--storage", "much"], "--storage"),
        ({"resources": {"it's": 1}}, [], "a resource's name"),
        ({"model": "/cache/only-there"}, [], "has no `memory`"),
    ],
)
def test_what_could_not_work_is_refused(tmp_path, tiny, entry, flags, message):
    path = write_file(tmp_path, {"model": str(tiny)} | entry)
    with pytest.raises(ConfigError, match=message):
        tokenmill("deploy", path, "--kubernetes", *flags)


def test_a_pod_is_as_large_as_its_model_needs(tmp_path, tiny, smol_folder):
    entries = [str(tiny), SMOL, {"model": SMOL, "name": "busy", "engine": {"mode": "server"}}]
    service = manifest_of(tmp_path, entries)["RayService"]
    groups = service["rayClusterConfig"]["workerGroupSpecs"]
    small, usual, busy = (int(group["rayStartParams"]["memory"]) for group in groups)
    assert small < usual < busy < 3 * 2**30
    limit = container_of(groups[1])["resources"]["limits"]["memory"]
    assert usual + pods.OBJECT_STORE_BYTES < int(limit.removesuffix("Mi")) * 2**20 < 3 * 2**30

    for entry, memory, tokens in ((SMOL, usual, 8192), (entries[2], busy, MOST_INFERRED_TOKENS)):
        options = entry_of({"model": entry} if entry == SMOL else entry).load_options()
        model = prepare_model(options, MemoryQuota(memory, memory))
        assert model.sizing.config.max_total_sequence_length >= tokens


def test_ranks_share_a_models_memory(smol_folder):
    engine = {"max_total_sequence_length": 200_000}
    whole = needs_of(entry_of({"model": SMOL, "engine": engine}))
    stage = needs_of(entry_of({"model": SMOL, "engine": engine | STAGES, "num_workers": 2}))
    assert 0.5 < stage.worker_memory / whole.worker_memory < 0.6
