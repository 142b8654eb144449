# Needs KServe and its Hugging Face runtime.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: classifier
spec:
  predictor:
    minReplicas: 1
    model:
      modelFormat: {name: huggingface}
      storageUri: s3://models/classifier
      # Otherwise it may start vLLM, which sizes itself by the whole card.
      args: [--backend=huggingface]
      resources:
        limits:
          # Without the count, KServe would start the server's CPU image.
          nvidia.com/gpu: 1
          nvidia.com/gpumem: 6Gi
      securityContext: # for Pod Security `restricted`; gpuslice does not need it
        runAsNonRoot: true
        runAsUser: 1000
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
