apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: pipelines.tusk.dev
spec:
  group: tusk.dev
  scope: Namespaced
  names: {kind: Pipeline, plural: pipelines, singular: pipeline}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Last Job, type: string, jsonPath: .status.lastJob}
        - {name: Reason, type: string, jsonPath: .status.reason}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              description: >-
                A Tusk pipeline spec. Its pipeline.name defaults to the resource's name. The server
                checks it, and the status says why if it is refused.
              type: object
              x-kubernetes-preserve-unknown-fields: true
            status:
              type: object
              properties:
                state:
                  description: running, standby, paused, crashing, failure or refused.
                  type: string
                lastJob:
                  description: The state of the newest job.
                  type: string
                reason: {type: string}
                observedGeneration: {type: integer, format: int64}
