"""The manifests are never run, so they are held against the schemas and against our commands."""

import copy
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from bidloop.cli import cli
from bidloop.config import load_config
from tests.support.dask_cluster import dask_options

FOLDER = Path(__file__).parents[2] / "deploy" / "kubernetes"
FILES = [*yaml.safe_load((FOLDER / "kustomization.yaml").read_text())["resources"], "cluster.yaml"]
RESOURCES = {
    f"{resource['kind']}/{resource['metadata']['name']}": resource
    for file in FILES
    for resource in yaml.safe_load_all((FOLDER / file).read_text())
}


def validate(resource):
    kubernetes_validate.validate(resource, "1.33", strict=True)


@pytest.mark.slow
def test_each_resource_fits_its_schema_and_a_misspelt_key_would_not():
    for resource in RESOURCES.values():
        validate(resource)
    misspelt = copy.deepcopy(RESOURCES["Deployment/bidloop-scorer"])
    misspelt["spec"]["template"]["spec"]["containers"][0]["readynessProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError, match="readynessProbe"):
        validate(misspelt)


@pytest.mark.parametrize("name", [name for name in RESOURCES if name.startswith("Deployment")])
def test_each_container_runs_a_real_command_on_the_port_that_is_probed(name):
    (container,) = RESOURCES[name]["spec"]["template"]["spec"]["containers"]
    command, *arguments = container["args"]
    if container.get("command") == ["dask"]:
        options = dask_options(container["args"])
        assert str(options.get("port") or options["scheduler"]).endswith("8786")
    else:
        options = cli.get_command(None, command).make_context(command, arguments).params
        assert options["port"] == container["ports"][0]["containerPort"]


def test_joiners_scale_up_to_the_number_of_partitions():
    scaler = RESOURCES["HorizontalPodAutoscaler/bidloop-joiner"]["spec"]
    assert scaler["maxReplicas"] == load_config(FOLDER / "bidloop.toml").kafka.partitions
