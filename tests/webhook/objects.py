"""One object of every workload kind, written out by hand so that the list of paths is checked against something."""

from tests.cluster import container

ARGO, TRAINER = "argoproj.io/v1alpha1", "trainer.kubeflow.org/v1alpha1"


def manifest(version, kind, spec, name="sample", **metadata):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}


def deployment(limits, name="sample", replicas=1, annotations=None, **spec):
    template = {
        "metadata": {"labels": {"app": name}, "annotations": annotations or {}},
        "spec": {"containers": [container("main", limits)], **spec},
    }
    selector = {"matchLabels": {"app": name}}
    return manifest("apps/v1", "Deployment", {"replicas": replicas, "selector": selector, "template": template}, name)


def quota(hard, name="gpu", used=None, **spec):
    """`used` is what Kubernetes has counted."""
    made = manifest("v1", "ResourceQuota", {"hard": hard, **spec}, name, namespace="default", uid=f"quota-{name}")
    return {**made, "status": {"used": used}} if used else made


def device_class(name, resource, **metadata):
    spec = {"selectors": [{"cel": {"expression": f"device.driver == '{name}'"}}], "extendedResourceName": resource}
    return manifest("resource.k8s.io/v1", "DeviceClass", spec, name, **metadata)


def inference_service(limits, model_format="sklearn", **model):
    model = {"modelFormat": {"name": model_format}, "resources": container("", limits)["resources"], **model}
    return manifest("serving.kserve.io/v1beta1", "InferenceService", {"predictor": {"model": model}})


def every_kind(limits):
    """Pairs of an object and the path of each of its containers."""
    spec = {"containers": [container("main", limits)]}
    inline = {"resources": spec["containers"][0]["resources"]}
    labels = {"app": "sample"}
    template = {"metadata": {"labels": labels}, "spec": spec}
    apps = {"selector": {"matchLabels": labels}, "template": template}
    job = {"template": {"spec": {**spec, "restartPolicy": "Never"}}}
    predictor = {**spec, "model": inline, "workerSpec": spec}
    llm = {
        "template": spec,
        "worker": spec,
        "prefill": {"template": spec, "worker": spec},
        "router": {"scheduler": {"template": spec}},
    }
    ray = {"headGroupSpec": {"template": template}, "workerGroupSpecs": [{"template": template}] * 2}
    in_ray = [f"{group}.template.spec" for group in ("headGroupSpec", "workerGroupSpecs[0]", "workerGroupSpecs[1]")]
    ray_job = {"rayClusterSpec": ray, "submitterPodTemplate": template}
    in_ray_job = [*(f"rayClusterSpec.{path}" for path in in_ray), "submitterPodTemplate.spec"]
    job_set = {"replicatedJobs": [{"name": name, "template": {"spec": job}} for name in ("launcher", "node")]}
    in_job_set = [f"replicatedJobs[{n}].template.spec.template.spec" for n in range(2)]
    named = [{"name": name, **inline} for name in ("a", "b", "c")]
    workflow = {
        "templates": [
            {"container": inline, "initContainers": named[:1], "sidecars": named[1:2]},
            {"script": inline},
            {"containerSet": {"containers": named[2:]}},
            {"steps": [[{"template": "other"}, {"inline": {"container": inline}}]]},
            {"dag": {"tasks": [{"inline": {"script": inline}}]}},
        ]
    }
    in_workflow = [
        *("templates[0].container!", "templates[0].initContainers[0]!", "templates[0].sidecars[0]!"),
        *("templates[1].script!", "templates[2].containerSet.containers[0]!"),
        *("templates[3].steps[0][1].inline.container!", "templates[4].dag.tasks[0].inline.script!"),
    ]
    usual = ["template.spec"]
    in_llm = ["template", "worker", "prefill.template", "prefill.worker", "router.scheduler.template"]
    table = [
        *(("apps/v1", kind, apps, usual) for kind in ("Deployment", "DaemonSet", "ReplicaSet")),
        ("apps/v1", "StatefulSet", {**apps, "serviceName": "sample"}, usual),
        ("v1", "ReplicationController", {"template": template}, usual),
        ("batch/v1", "Job", job, usual),
        (
            "batch/v1",
            "CronJob",
            {"schedule": "0 0 1 1 *", "jobTemplate": {"spec": job}},
            ["jobTemplate.spec." + usual[0]],
        ),
        *(("serving.knative.dev/v1", kind, {"template": template}, usual) for kind in ("Service", "Configuration")),
        ("serving.knative.dev/v1", "Revision", spec, [""]),
        (
            "serving.kserve.io/v1beta1",
            "InferenceService",
            {
                "predictor": {**predictor, "xgboost": inline},
                "canary": [{"predictor": predictor}],
                "transformer": spec,
                "explainer": {**spec, "art": inline},
            },
            [
                *("predictor", "predictor.model!", "predictor.xgboost!", "predictor.workerSpec"),
                *("canary[0].predictor", "canary[0].predictor.model!", "canary[0].predictor.workerSpec"),
                *("transformer", "explainer", "explainer.art!"),
            ],
        ),
        *(
            ("serving.kserve.io/v1alpha1", kind, {**spec, "workerSpec": spec}, ["", "workerSpec"])
            for kind in ("ServingRuntime", "ClusterServingRuntime")
        ),
        ("serving.kserve.io/v1alpha2", "LLMInferenceService", llm, in_llm),
        ("serving.kserve.io/v1alpha1", "LLMInferenceServiceConfig", llm, in_llm),
        ("kubeflow.org/v1", "Notebook", {"template": {"spec": spec}}, usual),
        (
            "kubeflow.org/v1",
            "PyTorchJob",
            {"pytorchReplicaSpecs": {"Master": {"template": template}, "Worker": {"template": template}}},
            ["pytorchReplicaSpecs.Master.template.spec", "pytorchReplicaSpecs.Worker.template.spec"],
        ),
        (
            "kubeflow.org/v1",
            "MPIJob",
            {"mpiReplicaSpecs": {"Launcher": {"template": template}, "Worker": {"template": template}}},
            ["mpiReplicaSpecs.Launcher.template.spec", "mpiReplicaSpecs.Worker.template.spec"],
        ),
        ("ray.io/v1", "RayCluster", ray, in_ray),
        ("ray.io/v1", "RayService", {"rayClusterConfig": ray}, [f"rayClusterConfig.{path}" for path in in_ray]),
        ("ray.io/v1", "RayJob", ray_job, in_ray_job),
        ("ray.io/v1", "RayCronJob", {"jobTemplate": ray_job}, [f"jobTemplate.{path}" for path in in_ray_job]),
        (
            "leaderworkerset.x-k8s.io/v1",
            "LeaderWorkerSet",
            {"leaderWorkerTemplate": {"size": 2, "leaderTemplate": template, "workerTemplate": template}},
            ["leaderWorkerTemplate.leaderTemplate.spec", "leaderWorkerTemplate.workerTemplate.spec"],
        ),
        ("jobset.x-k8s.io/v1alpha2", "JobSet", job_set, in_job_set),
        (TRAINER, "TrainJob", {"trainer": {"resourcesPerNode": inline["resources"]}}, ["trainer!"]),
        *(
            (TRAINER, kind, {"template": {"spec": job_set}}, [f"template.spec.{path}" for path in in_job_set])
            for kind in ("TrainingRuntime", "ClusterTrainingRuntime")
        ),
        (ARGO, "Rollout", apps, usual),
        *((ARGO, kind, workflow, in_workflow) for kind in ("Workflow", "WorkflowTemplate", "ClusterWorkflowTemplate")),
        (ARGO, "CronWorkflow", {"workflowSpec": workflow}, [f"workflowSpec.{path}" for path in in_workflow]),
        ("batch.volcano.sh/v1alpha1", "Job", {"tasks": [{"template": template}]}, ["tasks[0].template.spec"]),
    ]
    return [
        (manifest(version, kind, body), [_container_path(p) for p in paths]) for version, kind, body, paths in table
    ]


def _container_path(path):
    """A path that ends in ! is a container's own; any other is a pod spec's."""
    return f"spec.{path[:-1]}" if path.endswith("!") else ".".join(filter(None, ("spec", path, "containers[0]")))


def definition_of(obj):
    """A CRD with the real group, version and plural, and no schema."""
    group, version = obj["apiVersion"].split("/")
    kind = obj["kind"]
    plural = kind.lower() + "s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Cluster" if kind.startswith("Cluster") else "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
    }
    return manifest("apiextensions.k8s.io/v1", "CustomResourceDefinition", spec, f"{plural}.{group}")
