"""Validates docs/examples/rayjob.yaml, and rejects unknown fields. It needs `pip install kubernetes-validate`.

The optional argument is the path of KubeRay's `ray.io_rayjobs.yaml`. Without it, only the volume claim and the pod
templates are validated.
"""

import argparse
from pathlib import Path
from typing import Any

import jsonschema
import kubernetes_validate
import yaml

MANIFEST_PATH = Path(__file__).parents[2] / "docs" / "examples" / "rayjob.yaml"
KUBERNETES_VERSION = "1.34"


def forbid_unknown_fields(schema: dict[str, Any]) -> None:
    """Make `schema` reject the fields that Kubernetes would drop. A JSON schema accepts them by default."""
    if "properties" in schema and not schema.get("x-kubernetes-preserve-unknown-fields"):
        schema.setdefault("additionalProperties", False)
    for child in (*schema.get("properties", {}).values(), schema.get("items"), schema.get("additionalProperties")):
        if isinstance(child, dict):
            forbid_unknown_fields(child)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crd_path", nargs="?", type=Path)
    crd_path = parser.parse_args().crd_path
    volume_claim, ray_job = yaml.safe_load_all(MANIFEST_PATH.read_text())
    cluster = ray_job["spec"]["rayClusterSpec"]
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    pod_templates = [{"apiVersion": "v1", "kind": "PodTemplate", "template": group["template"]} for group in groups]
    for resource in (volume_claim, *pod_templates):
        kubernetes_validate.validate(resource, KUBERNETES_VERSION, strict=True)
    print(f"The volume claim and the pod templates are valid in Kubernetes {KUBERNETES_VERSION}.")
    if crd_path:
        versions = {version["name"]: version for version in yaml.safe_load(crd_path.read_text())["spec"]["versions"]}
        schema = versions[ray_job["apiVersion"].partition("/")[2]]["schema"]["openAPIV3Schema"]
        forbid_unknown_fields(schema)
        jsonschema.validate(ray_job, schema, jsonschema.Draft4Validator)
        print(f"The RayJob is valid against {crd_path}.")


if __name__ == "__main__":
    main()
