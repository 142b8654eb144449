"""Workloads whose pods are in gangs. Every GPU pod asks for 10000 MiB unless told otherwise."""

from gpuslice.core import names
from tests.cluster import container
from tests.webhook.objects import deployment, manifest

MIB = 10000
OPT_IN = {"gangsFrom": ["LeaderWorkerSet", "JobSet"]}
LWS_EXCLUSIVE = {"leaderworkerset.sigs.k8s.io/exclusive-topology": "rack"}
JOB_SET_EXCLUSIVE = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "rack"}


def gang(size, name=None):
    return {names.GANG_SIZE: str(size), **({names.GANG: name} if name else {})}


def template(annotations=None, mib=MIB, labels=None, **spec):
    pod = {"containers": [container("main", mib)], "restartPolicy": "Never", "terminationGracePeriodSeconds": 0}
    return {"metadata": {"annotations": dict(annotations or {}), "labels": labels or {}}, "spec": pod | spec}


def job(annotations, parallelism, mib=MIB, name="sample", labels=None, pod=None, **spec):
    pods = template(annotations, mib, labels, **(pod or {}))
    return manifest("batch/v1", "Job", {"parallelism": parallelism, "template": pods, **spec}, name)


def replicated(kind, annotations, replicas, mib=MIB, **spec):
    obj = deployment(mib, replicas=replicas, annotations=dict(annotations), terminationGracePeriodSeconds=0)
    obj["spec"] |= spec | ({"serviceName": "sample"} if kind == "StatefulSet" else {})
    return obj | {"kind": kind}


def rolling(surge, unavailable):
    return {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}}


def leader_worker_set(size, leader=None, worker=None, annotations=None, **spec):
    group = {"size": size, "workerTemplate": worker or template(), **({"leaderTemplate": leader} if leader else {})}
    spec = {"leaderWorkerTemplate": group, **spec}
    return manifest("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", spec, annotations=dict(annotations or {}))


def replicated_job(name, annotations, parallelism, mib=MIB, **more):
    return {"name": name, "template": {"spec": job(annotations, parallelism, mib)["spec"]}, **more}


def job_set(*jobs, annotations=None, **spec):
    spec = {"replicatedJobs": list(jobs), **spec}
    return manifest("jobset.x-k8s.io/v1alpha2", "JobSet", spec, annotations=dict(annotations or {}))


def runtime(**launcher):
    jobs = {"replicatedJobs": [replicated_job("a", {}, 2), replicated_job("launcher", {}, 1, {}, **launcher)]}
    spec = {"podGroupPolicy": {"coscheduling": {}}, "template": {"spec": jobs}}
    return manifest("trainer.kubeflow.org/v1alpha1", "TrainingRuntime", spec)


def mpi_job(annotations, workers, **spec):
    roles = {"Launcher": {"template": template(annotations, {})}}
    roles["Worker"] = {"replicas": workers, "template": template(annotations)}
    return manifest("kubeflow.org/v2beta1", "MPIJob", {"mpiReplicaSpecs": roles, **spec})


def pytorch_job(annotations, workers):
    roles = {"Master": {"template": template(annotations)}}
    roles["Worker"] = {"replicas": workers, "template": template(annotations)}
    return manifest("kubeflow.org/v1", "PyTorchJob", {"pytorchReplicaSpecs": roles})


def volcano_job(**spec):
    """A launcher with no GPU that depends on two workers."""
    launcher = {"name": "launcher", "replicas": 1, "template": template(mib={}), "dependsOn": {"name": ["worker"]}}
    tasks = [{"name": "worker", "replicas": 2, "template": template()}, launcher]
    return manifest("batch.volcano.sh/v1alpha1", "Job", {"tasks": tasks, **spec})


def ray_job(annotations, **cluster):
    """A head with no GPU, two workers and a submitter."""
    cluster["headGroupSpec"] = {"template": template(annotations, {})}
    cluster["workerGroupSpecs"] = [{"replicas": 2, "template": template(annotations)}]
    return manifest(
        "ray.io/v1", "RayJob", {"rayClusterSpec": cluster, "submitterPodTemplate": template(annotations, {})}
    )


def pod_group(name, size):
    return manifest("scheduling.x-k8s.io/v1alpha1", "PodGroup", {"minMember": size}, name)
