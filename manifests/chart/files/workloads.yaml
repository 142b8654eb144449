# The kinds whose pod templates are checked and previewed. Helm and Python both read this file.
# Each entry has the form of the setting admission.workloads, which adds to the list.
- group: apps
  kind: Deployment
  resource: deployments
  pods: &replicated
    - {spec: spec.template.spec, replicas: [spec.replicas]}
- {group: apps, kind: StatefulSet, resource: statefulsets, pods: *replicated}
- {group: apps, kind: ReplicaSet, resource: replicasets, pods: *replicated}
- {group: "", kind: ReplicationController, resource: replicationcontrollers, pods: *replicated}
- group: apps
  kind: DaemonSet
  resource: daemonsets
  pods:
    - {spec: spec.template.spec}
- group: batch
  kind: Job
  resource: jobs
  pods:
    - &job {within: spec, spec: template.spec, replicas: [parallelism], maxReplicas: completions}
- group: batch
  kind: CronJob
  resource: cronjobs
  pods:
    - {<<: *job, within: spec.jobTemplate.spec}

- group: serving.knative.dev
  kind: Service
  resource: services
  pods: &knative
    - spec: spec.template.spec
      replicas:
        - spec.template.metadata.annotations[autoscaling.knative.dev/min-scale]
        - spec.template.metadata.annotations[autoscaling.knative.dev/minScale]
- {group: serving.knative.dev, kind: Configuration, resource: configurations, pods: *knative}
- group: serving.knative.dev
  kind: Revision
  resource: revisions
  pods:
    - spec: spec
      replicas:
        - metadata.annotations[autoscaling.knative.dev/min-scale]
        - metadata.annotations[autoscaling.knative.dev/minScale]

- group: serving.kserve.io
  kind: InferenceService
  resource: inferenceservices
  pods:
    - spec: spec.predictor
      containers: &frameworks
        [model, sklearn, xgboost, tensorflow, pytorch, triton, onnx, huggingface, pmml, lightgbm, paddle]
      annotations: [metadata.annotations, spec.predictor.annotations]
      replicas: [spec.predictor.minReplicas]
      partial: true
    - spec: spec.predictor.workerSpec
      annotations: [metadata.annotations, spec.predictor.annotations]
      partial: true
    - spec: spec.canary[].predictor
      containers: *frameworks
      annotations: [metadata.annotations, "spec.canary[].predictor.annotations"]
      replicas: ["spec.canary[].predictor.minReplicas"]
      partial: true
    - spec: spec.canary[].predictor.workerSpec
      annotations: [metadata.annotations, "spec.canary[].predictor.annotations"]
      partial: true
    - spec: spec.transformer
      annotations: [metadata.annotations, spec.transformer.annotations]
      replicas: [spec.transformer.minReplicas]
    - spec: spec.explainer
      containers: [art]
      annotations: [metadata.annotations, spec.explainer.annotations]
      replicas: [spec.explainer.minReplicas]
- group: serving.kserve.io
  kind: ServingRuntime
  resource: servingruntimes
  pods: &runtime
    - {spec: spec, annotations: [spec.annotations], partial: true}
    - {spec: spec.workerSpec, annotations: [spec.workerSpec.annotations], partial: true}
- {group: serving.kserve.io, kind: ClusterServingRuntime, resource: clusterservingruntimes, pods: *runtime}
- group: serving.kserve.io
  kind: LLMInferenceService
  resource: llminferenceservices
  pods: &llm
    - {spec: spec.template, annotations: [spec.annotations], replicas: [spec.replicas], partial: true}
    - {spec: spec.worker, annotations: [spec.annotations], partial: true}
    - spec: spec.prefill.template
      annotations: [spec.prefill.annotations]
      replicas: [spec.prefill.replicas]
      partial: true
    - {spec: spec.prefill.worker, annotations: [spec.prefill.annotations], partial: true}
    - spec: spec.router.scheduler.template
      annotations: [spec.router.scheduler.annotations]
      replicas: [spec.router.scheduler.replicas]
      partial: true
- {group: serving.kserve.io, kind: LLMInferenceServiceConfig, resource: llminferenceserviceconfigs, pods: *llm}

- group: kubeflow.org
  kind: Notebook
  resource: notebooks
  pods:
    - {spec: spec.template.spec, annotations: [metadata.annotations]}
- group: kubeflow.org
  kind: PyTorchJob
  resource: pytorchjobs
  pods:
    - {spec: spec.pytorchReplicaSpecs.*.template.spec, replicas: [spec.pytorchReplicaSpecs.*.replicas]}
- group: kubeflow.org
  kind: MPIJob
  resource: mpijobs
  pods:
    - {spec: spec.mpiReplicaSpecs.*.template.spec, replicas: [spec.mpiReplicaSpecs.*.replicas]}
- group: trainer.kubeflow.org
  kind: TrainJob
  resource: trainjobs
  pods:
    # Trainer's runtimes call the job that trains, and its container, `node`. Before runtimePatches, it had overrides.
    - spec: spec.trainer
      containers: [.]
      containerName: node
      resourcesKey: resourcesPerNode
      replicas: [.numNodes]
      annotations:
        - spec.podTemplateOverrides[targetJobs.name=node].metadata.annotations
        - spec.runtimePatches[].trainingRuntimeSpec.template.spec.replicatedJobs[name=node].template.spec.template.metadata.annotations
      patches:
        - spec.podTemplateOverrides[targetJobs.name=node].spec
        - spec.runtimePatches[].trainingRuntimeSpec.template.spec.replicatedJobs[name=node].template.spec.template.spec
      partial: true
- group: trainer.kubeflow.org
  kind: TrainingRuntime
  resource: trainingruntimes
  pods: &training
    - spec: spec.template.spec.replicatedJobs[name=node].template.spec.template.spec
      replicas: [spec.mlPolicy.numNodes]
      partial: true
    - {<<: *job, within: "spec.template.spec.replicatedJobs[].template.spec", partial: true}
- {group: trainer.kubeflow.org, kind: ClusterTrainingRuntime, resource: clustertrainingruntimes, pods: *training}

- group: ray.io
  kind: RayCluster
  resource: rayclusters
  pods:
    - &head {within: spec, spec: headGroupSpec.template.spec}
    - &workers
      within: spec.workerGroupSpecs[]
      spec: template.spec
      replicas: [replicas]
      minReplicas: minReplicas
      maxReplicas: maxReplicas
      times: numOfHosts
- group: ray.io
  kind: RayService
  resource: rayservices
  pods:
    - {<<: *head, within: spec.rayClusterConfig}
    - {<<: *workers, within: "spec.rayClusterConfig.workerGroupSpecs[]"}
- group: ray.io
  kind: RayJob
  resource: rayjobs
  pods:
    - {<<: *head, within: spec.rayClusterSpec}
    - {<<: *workers, within: "spec.rayClusterSpec.workerGroupSpecs[]"}
    - {spec: spec.submitterPodTemplate.spec}
- group: ray.io
  kind: RayCronJob
  resource: raycronjobs
  pods:
    - {<<: *head, within: spec.jobTemplate.rayClusterSpec}
    - {<<: *workers, within: "spec.jobTemplate.rayClusterSpec.workerGroupSpecs[]"}
    - {spec: spec.jobTemplate.submitterPodTemplate.spec}

- group: leaderworkerset.x-k8s.io
  kind: LeaderWorkerSet
  resource: leaderworkersets
  pods:
    - {spec: spec.leaderWorkerTemplate.leaderTemplate.spec, replicas: [spec.replicas]}
    - spec: spec.leaderWorkerTemplate.workerTemplate.spec
      replicas: [spec.replicas]
      times: spec.leaderWorkerTemplate.size
      leader: spec.leaderWorkerTemplate.leaderTemplate
- group: jobset.x-k8s.io
  kind: JobSet
  resource: jobsets
  pods:
    - within: spec.replicatedJobs[]
      spec: template.spec.template.spec
      replicas: [template.spec.parallelism]
      maxReplicas: template.spec.completions
      times: replicas
- group: batch.volcano.sh
  kind: Job
  resource: jobs
  pods:
    - spec: spec.tasks[].template.spec
      replicas: ["spec.tasks[].replicas"]
      schedulerName: spec.schedulerName

# A Rollout with a workloadRef has no template: the Deployment that it names is checked instead.
- {group: argoproj.io, kind: Rollout, resource: rollouts, pods: *replicated}
- group: argoproj.io
  kind: Workflow
  resource: workflows
  pods:
    - &template
      within: spec
      spec: templates[]
      containers: [container, script, "containerSet.containers[]", "sidecars[]"]
      containerName: main
      annotations: [podMetadata.annotations, .metadata.annotations]
      defaults: templateDefaults
      inherits:
        # An inline template has these from the template that holds it.
        - {path: "templates[].nodeSelector"}
        - {path: "templates[].affinity"}
        - {path: "templates[].tolerations"}
        - {path: nodeSelector}
        - {path: affinity}
        - {path: tolerations}
        - {path: schedulerName}
        - {path: resourceClaims}
        - {path: podPriorityClassName, field: priorityClassName}
      patches: [podSpecPatch, .podSpecPatch]
      parameters: true
      notConsidered: [how many steps run at once, "the node selector, affinity and tolerations of a calling template"]
    - &step {<<: *template, spec: "templates[].steps[][].inline"}
    - &task {<<: *template, spec: "templates[].dag.tasks[].inline"}
    # The templates are in another object, and this one may patch their main container.
    - &reference {<<: *template, spec: workflowTemplateRef, containers: [.], partial: true}
- group: argoproj.io
  kind: CronWorkflow
  resource: cronworkflows
  pods:
    - {<<: *template, within: spec.workflowSpec}
    - {<<: *step, within: spec.workflowSpec}
    - {<<: *task, within: spec.workflowSpec}
    - {<<: *reference, within: spec.workflowSpec}
- group: argoproj.io
  kind: WorkflowTemplate
  resource: workflowtemplates
  pods: &library
    - {<<: *template, partial: true}
    - {<<: *step, partial: true}
    - {<<: *task, partial: true}
- {group: argoproj.io, kind: ClusterWorkflowTemplate, resource: clusterworkflowtemplates, pods: *library}
