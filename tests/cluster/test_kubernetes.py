import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from tests.support.clusters import write_file
from tests.support.commands import tokenmill
from tokenmill.cluster import apps

SMALL = {"model": "org/small", "cpus": 2, "autoscaling": {"min_replicas": 0, "max_replicas": 3}}
LARGE = {"model": "org/large", "gpus": 1, "memory": "32GiB", "replicas": 2}


@pytest.fixture
def printed(tmp_path):
    path = write_file(tmp_path, SMALL, LARGE)
    return tokenmill("deploy", path, "--kubernetes", "--image", "own:1")


def test_workers_follow_the_entries(printed):
    service, claim = yaml.safe_load_all(printed)
    small, large = service["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    assert [(group["minReplicas"], group["maxReplicas"]) for group in (small, large)] == [
        (0, 4),
        (2, 3),
    ]
    pod = large["template"]["spec"]
    assert pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"
    assert pod["volumes"][0]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert pod["containers"][0]["image"] == "own:1"


def test_ray_accepts_the_serve_config_and_builds_its_applications(printed):
    service, _ = yaml.safe_load_all(printed)
    config = ServeDeploySchema.model_validate(yaml.safe_load(service["spec"]["serveConfigV2"]))
    assert len(config.applications) == 3
    for application in config.applications:
        module, builder = application.import_path.split(":")
        assert module == apps.__name__
        assert getattr(apps, builder)(application.args)._bound_deployment.user_config["config"]
