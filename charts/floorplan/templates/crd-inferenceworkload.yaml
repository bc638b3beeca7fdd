{{- if include "floorplan.installsCrds" . }}
# Generated from the models by `python -m floorplan_core.api`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferenceworkloads.floorplan.dev
  labels: {{- include "floorplan.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false
spec:
  group: floorplan.dev
  scope: Namespaced
  names:
    kind: InferenceWorkload
    listKind: InferenceWorkloadList
    plural: inferenceworkloads
    singular: inferenceworkload
    shortNames:
    - iw
    categories:
    - floorplan
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Desired
      type: integer
      jsonPath: .spec.replicas
      priority: 0
    - name: Ready
      type: integer
      jsonPath: .status.readyReplicas
      priority: 0
    - name: Up-to-date
      type: integer
      jsonPath: .status.updatedReplicas
      priority: 0
    - name: SMs
      type: string
      jsonPath: .spec.partition.sms
      priority: 0
    - name: Memory
      type: string
      jsonPath: .spec.partition.memory
      priority: 0
    - name: Placement
      type: string
      jsonPath: .status.conditions[?(@.type=="Placed")].reason
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    - name: Model
      type: string
      jsonPath: .status.conditions[?(@.type=="Compacted")].reason
      priority: 1
    - name: Progress
      type: string
      jsonPath: .status.conditions[?(@.type=="Progressing")].reason
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Placed")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: Replicas of a pod, each held to its own SMs and memory on one GPU.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: What to run. Every field may change at any time.
            properties:
              replicas:
                description: How many pods to run.
                maximum: 10000
                minimum: 0
                type: integer
                format: int32
                default: 1
              partition:
                description: 'What each replica gets: a part of one GPU, or whole ones.'
                properties:
                  sms:
                    description: How many SMs, or `all` for a whole GPU. Rounded up to a multiple of 8 when `clusterSize`
                      is 4 or 8, and of 2 otherwise. Required unless `gpus` is set, as is `memory`.
                    maxLength: 32
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations: &id001
                    - message: should be a whole number from 1 to 1024, or `all`
                      rule: 'type(self) == int ? (self >= 1 && self <= 1024) : (self == ''all'')'
                  memory:
                    description: GPU memory for the whole container, such as 16Gi. `all` takes all that a GPU offers,
                      and so leaves none for another replica.
                    maxLength: 32
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations: &id002
                    - message: should be an amount from 1Mi to 1Pi, such as 16Gi, or `all`
                      rule: 'type(self) == int ? (self >= 1048576 && self <= 1125899906842624) : (self == ''all''
                        || (self.matches(r''^([0-9]{1,16}(\.[0-9]{0,9})?|\.[0-9]{1,9})([KMGTP]i|[kMGTP]|[eE]\+?[0-9]{1,2})?$'')
                        && isQuantity(self) && !quantity(self).isLessThan(quantity(''1Mi'')) && !quantity(self).isGreaterThan(quantity(''1Pi''))))'
                  maxSMs:
                    maxLength: 32
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations: &id003
                    - message: should be a whole number from 1 to 1024, or `all`
                      rule: 'type(self) == int ? (self >= 1 && self <= 1024) : (self == ''all'')'
                    description: The most SMs that a replica runs on, or `all`. Beyond `sms`, which stay its own,
                      it borrows those that nobody holds and those that neighbours lend. With this set, `sms` can
                      change without a restart.
                  lend:
                    enum: &id004
                    - Never
                    - WhenIdle
                    - ForBursts
                    - Always
                    type: string
                    description: 'When neighbours with `maxSMs` may run on this replica''s SMs: Never, which is
                      the default, WhenIdle, ForBursts or Always. ForBursts is WhenIdle, and also lets a neighbour
                      read a prompt there at any time.'
                  gpus:
                    maximum: 16
                    minimum: 1
                    type: integer
                    description: Whole GPUs of one node, in place of `sms` and `memory`. They run outside MPS with
                      no preload library, and the settings below, but for `container`, do nothing.
                    format: int32
                  clusterSize:
                    description: The largest thread-block cluster that the kernels launch. With 1 or 2, SMs that
                      large clusters cannot reach are usable too, and a larger launch fails. Ignored on GPUs with
                      no clusters.
                    enum: &id005
                    - 1
                    - 2
                    - 4
                    - 8
                    type: integer
                    format: int64
                    default: 8
                  affinity:
                    description: Spread balances the SMs over both sides and many GPCs, which is fastest for ordinary
                      kernels. OneSide keeps them on one side, or the replica waits.
                    enum: &id006
                    - Spread
                    - OneSide
                    type: string
                    default: Spread
                  profile:
                    description: What the workload is bound by. Bandwidth replicas are kept on different GPUs where
                      there is room.
                    enum: &id007
                    - Balanced
                    - Compute
                    - Bandwidth
                    type: string
                    default: Balanced
                  memoryTraffic:
                    description: Paced keeps fewer memory reads in flight. That slows this workload's streaming
                      kernels a little, and shortens its neighbours' waits for memory. Ignored on a whole GPU.
                    enum: &id008
                    - Full
                    - Paced
                    type: string
                    default: Full
                  container:
                    maxLength: 63
                    minLength: 1
                    type: string
                    description: The container that gets the partition. Needed when there are several; the others
                      see no GPU.
                required: &id009 []
                type: object
                x-kubernetes-validations: &id010
                - fieldPath: .sms
                  message: required
                  reason: FieldValueRequired
                  rule: has(self.gpus) || has(self.sms)
                - fieldPath: .memory
                  message: required
                  reason: FieldValueRequired
                  rule: has(self.gpus) || has(self.memory)
                - message: gpus takes whole GPUs, so leave sms and memory out
                  rule: '!has(self.gpus) || (!has(self.sms) || string(self.sms) == ''all'') && (!has(self.memory)
                    || string(self.memory) == ''all'')'
                - fieldPath: .maxSMs
                  message: should be at least sms, or `all`
                  rule: '!has(self.maxSMs) || !has(self.sms) || type(self.maxSMs) != int || type(self.sms) != int
                    || self.maxSMs >= self.sms'
                - fieldPath: .maxSMs
                  message: a whole GPU has no neighbours to borrow from or lend to, so leave this out
                  rule: '!has(self.maxSMs) || !has(self.gpus) && (!has(self.sms) || type(self.sms) == int)'
                - fieldPath: .lend
                  message: a whole GPU has no neighbours to borrow from or lend to, so leave this out
                  rule: '!has(self.lend) || self.lend == ''Never'' || !has(self.gpus) && (!has(self.sms) || type(self.sms)
                    == int)'
              gpuSelector:
                description: Limits replicas to the GPUTopology objects with matching labels, such as floorplan.dev/product.
                properties:
                  matchLabels:
                    description: Labels that must have exactly these values.
                    maxProperties: 64
                    type: object
                    additionalProperties:
                      maxLength: 63
                      type: string
                  matchExpressions:
                    description: Tests of labels against sets of values.
                    items:
                      description: A test of one label.
                      properties:
                        key:
                          description: The label's name.
                          maxLength: 317
                          minLength: 1
                          type: string
                        operator:
                          description: How the label is tested. NotIn also holds where the label is absent.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: The values for In and NotIn.
                          items:
                            maxLength: 63
                            type: string
                          maxItems: 256
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need values; Exists and DoesNotExist take none
                        rule: (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)
                    maxItems: 64
                    type: array
                type: object
              placement:
                description: Spread puts replicas on as many GPUs as it can, short of the last empty ones and the
                  largest. Pack fills the GPUs in use first. A change moves no replica.
                enum:
                - Spread
                - Pack
                type: string
                default: Spread
              strategy:
                description: How replicas are replaced when the spec changes.
                properties:
                  type:
                    description: RollingUpdate replaces a few replicas at a time. Recreate stops all the old ones
                      first.
                    enum:
                    - RollingUpdate
                    - Recreate
                    type: string
                    default: RollingUpdate
                  maxSurge:
                    description: How many replicas may exist beyond `replicas` in a rolling update; each needs a
                      free partition. A percentage of `replicas` rounds up.
                    maxLength: 32
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: should be a whole number from 0 to 10000, or a percentage from 0% to 100%
                      rule: 'type(self) == int ? (self >= 0 && self <= 10000) : (self.matches(''^(100|[1-9]?[0-9])%$''))'
                    default: 1
                  maxUnavailable:
                    description: How many of `replicas` may be unready in a rolling update. A percentage rounds
                      down.
                    maxLength: 32
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: should be a whole number from 0 to 10000, or a percentage from 0% to 100%
                      rule: 'type(self) == int ? (self >= 0 && self <= 10000) : (self.matches(''^(100|[1-9]?[0-9])%$''))'
                    default: 0
                  rollingUpdate:
                    properties:
                      maxSurge:
                        maxLength: 32
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: should be a whole number from 0 to 10000, or a percentage from 0% to 100%
                          rule: 'type(self) == int ? (self >= 0 && self <= 10000) : (self.matches(''^(100|[1-9]?[0-9])%$''))'
                        description: Takes the place of `strategy.maxSurge`.
                      maxUnavailable:
                        maxLength: 32
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: should be a whole number from 0 to 10000, or a percentage from 0% to 100%
                          rule: 'type(self) == int ? (self >= 0 && self <= 10000) : (self.matches(''^(100|[1-9]?[0-9])%$''))'
                        description: Takes the place of `strategy.maxUnavailable`.
                    type: object
                    description: The same two limits, where a Deployment has them.
                type: object
                x-kubernetes-validations:
                - message: maxSurge and maxUnavailable may not both be 0, or no rollout could start
                  rule: 'self.type == ''Recreate'' || !(has(self.rollingUpdate) && has(self.rollingUpdate.maxSurge)
                    ? string(self.rollingUpdate.maxSurge) in [''0'', ''0%''] : string(self.maxSurge) in [''0'',
                    ''0%'']) || !(has(self.rollingUpdate) && has(self.rollingUpdate.maxUnavailable) ? string(self.rollingUpdate.maxUnavailable)
                    in [''0'', ''0%''] : string(self.maxUnavailable) in [''0'', ''0%''])'
                default:
                  type: RollingUpdate
                  maxSurge: 1
                  maxUnavailable: 0
              minReadySeconds:
                description: How long a new replica must have been ready before it counts as available, and an old
                  one may stop.
                maximum: 2147483647
                minimum: 0
                type: integer
                format: int32
                default: 0
              progressDeadlineSeconds:
                description: A rollout in which no further replica becomes available for this long is reported as
                  ProgressDeadlineExceeded. It is not undone. The time to download to `storage` or compact is left
                  out.
                maximum: 2147483647
                minimum: 1
                type: integer
                format: int32
                default: 1800
              revisionHistoryLimit:
                description: How many earlier revisions are kept for `floorplan rollout undo`. The last that served
                  is kept too.
                maximum: 1000
                minimum: 0
                type: integer
                format: int32
                default: 10
              template:
                type: object
                description: A pod template with an unmodified CUDA image. It may not ask for `nvidia.com/gpu` or
                  `floorplan.dev/*`, or set `nodeName`, `CUDA_MPS_*` or `NVIDIA_VISIBLE_DEVICES`. A cluster requires
                  it unless `model.server` is set; `floorplan plan` does not.
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  spec:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      nodeName:
                        type: string
                      containers:
                        type: array
                        minItems: 1
                        maxItems: 32
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          properties:
                            name:
                              type: string
                              maxLength: 63
                            env:
                              type: array
                              maxItems: 1024
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  name:
                                    type: string
                                    maxLength: 1024
                                    x-kubernetes-validations:
                                    - rule: '!(self in [''NVIDIA_VISIBLE_DEVICES'', ''FLOORPLAN_POD_UID'', ''FLOORPLAN_SLOT''])
                                        && !self.startsWith(''CUDA_MPS_'')'
                                      message: env may not set NVIDIA_VISIBLE_DEVICES, FLOORPLAN_POD_UID, FLOORPLAN_SLOT
                                        or CUDA_MPS_*
                                required:
                                - name
                            resources:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                limits:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  properties:
                                    nvidia.com/gpu:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-0:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-1:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-2:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-3:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-4:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-5:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-6:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-7:
                                      x-kubernetes-int-or-string: true
                                  x-kubernetes-validations:
                                  - rule: '!has(self.nvidia__dot__com__slash__gpu) && !has(self.floorplan__dot__dev__slash__gpu__dash__0)
                                      && !has(self.floorplan__dot__dev__slash__gpu__dash__1) && !has(self.floorplan__dot__dev__slash__gpu__dash__2)
                                      && !has(self.floorplan__dot__dev__slash__gpu__dash__3) && !has(self.floorplan__dot__dev__slash__gpu__dash__4)
                                      && !has(self.floorplan__dot__dev__slash__gpu__dash__5) && !has(self.floorplan__dot__dev__slash__gpu__dash__6)
                                      && !has(self.floorplan__dot__dev__slash__gpu__dash__7)'
                                    message: may not ask for nvidia.com/gpu or floorplan.dev/*; `partition` gives
                                      the GPU
                                requests:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  properties:
                                    nvidia.com/gpu:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-0:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-1:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-2:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-3:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-4:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-5:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-6:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-7:
                                      x-kubernetes-int-or-string: true
                                  x-kubernetes-validations:
                                  - rule: '!has(self.nvidia__dot__com__slash__gpu) && !has(self.floorplan__dot__dev__slash__gpu__dash__0)
                                      && !has(self.floorplan__dot__dev__slash__gpu__dash__1) && !has(self.floorplan__dot__dev__slash__gpu__dash__2)
                                      && !has(self.floorplan__dot__dev__slash__gpu__dash__3) && !has(self.floorplan__dot__dev__slash__gpu__dash__4)
                                      && !has(self.floorplan__dot__dev__slash__gpu__dash__5) && !has(self.floorplan__dot__dev__slash__gpu__dash__6)
                                      && !has(self.floorplan__dot__dev__slash__gpu__dash__7)'
                                    message: may not ask for nvidia.com/gpu or floorplan.dev/*; `partition` gives
                                      the GPU
                          required:
                          - name
                      initContainers:
                        type: array
                        minItems: 0
                        maxItems: 32
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          properties:
                            name:
                              type: string
                              maxLength: 63
                            env:
                              type: array
                              maxItems: 1024
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  name:
                                    type: string
                                    maxLength: 1024
                                    x-kubernetes-validations:
                                    - rule: '!(self in [''NVIDIA_VISIBLE_DEVICES'', ''FLOORPLAN_POD_UID'', ''FLOORPLAN_SLOT''])
                                        && !self.startsWith(''CUDA_MPS_'')'
                                      message: env may not set NVIDIA_VISIBLE_DEVICES, FLOORPLAN_POD_UID, FLOORPLAN_SLOT
                                        or CUDA_MPS_*
                                required:
                                - name
                            resources:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                limits:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  properties:
                                    nvidia.com/gpu:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-0:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-1:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-2:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-3:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-4:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-5:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-6:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-7:
                                      x-kubernetes-int-or-string: true
                                  x-kubernetes-validations:
                                  - rule: '!has(self.nvidia__dot__com__slash__gpu) && !has(self.floorplan__dot__dev__slash__gpu__dash__0)
                                      && !has(self.floorplan__dot__dev__slash__gpu__dash__1) && !has(self.floorplan__dot__dev__slash__gpu__dash__2)
                                      && !has(self.floorplan__dot__dev__slash__gpu__dash__3) && !has(self.floorplan__dot__dev__slash__gpu__dash__4)
                                      && !has(self.floorplan__dot__dev__slash__gpu__dash__5) && !has(self.floorplan__dot__dev__slash__gpu__dash__6)
                                      && !has(self.floorplan__dot__dev__slash__gpu__dash__7)'
                                    message: may not ask for nvidia.com/gpu or floorplan.dev/*; `partition` gives
                                      the GPU
                                requests:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  properties:
                                    nvidia.com/gpu:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-0:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-1:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-2:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-3:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-4:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-5:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-6:
                                      x-kubernetes-int-or-string: true
                                    floorplan.dev/gpu-7:
                                      x-kubernetes-int-or-string: true
                                  x-kubernetes-validations:
                                  - rule: '!has(self.nvidia__dot__com__slash__gpu) && !has(self.floorplan__dot__dev__slash__gpu__dash__0)
                                      && !has(self.floorplan__dot__dev__slash__gpu__dash__1) && !has(self.floorplan__dot__dev__slash__gpu__dash__2)
                                      && !has(self.floorplan__dot__dev__slash__gpu__dash__3) && !has(self.floorplan__dot__dev__slash__gpu__dash__4)
                                      && !has(self.floorplan__dot__dev__slash__gpu__dash__5) && !has(self.floorplan__dot__dev__slash__gpu__dash__6)
                                      && !has(self.floorplan__dot__dev__slash__gpu__dash__7)'
                                    message: may not ask for nvidia.com/gpu or floorplan.dev/*; `partition` gives
                                      the GPU
                          required:
                          - name
                    x-kubernetes-validations:
                    - rule: '!has(self.nodeName) || self.nodeName == '''''
                      message: nodeName may not be set; use nodeSelector or gpuSelector
              model:
                properties:
                  source:
                    description: '`hf://owner/name` for a model on the Hugging Face hub, or `pvc://claim/path` for
                      a folder.'
                    maxLength: 1024
                    type: string
                    x-kubernetes-validations:
                    - message: should look like hf://owner/name or pvc://claim/path
                      rule: self.matches('^(hf://[A-Za-z0-9_][-.A-Za-z0-9_]*(/[A-Za-z0-9_][-.A-Za-z0-9_]*)?|pvc://[a-z0-9]([-.a-z0-9]*[a-z0-9])?(/.*)?)$')
                        && !('..' in self.split('/'))
                  revision:
                    description: A branch, tag or commit of a hub model. A branch that moves later is not followed.
                    maxLength: 255
                    minLength: 1
                    type: string
                    default: main
                  tokenSecretRef:
                    properties:
                      name:
                        description: A Secret in the workload's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                      key:
                        description: The key that holds the token.
                        maxLength: 253
                        minLength: 1
                        type: string
                    required:
                    - name
                    - key
                    type: object
                    description: The hub token, for a private or gated model. Only the container that downloads
                      gets it.
                  storage:
                    properties:
                      claimName:
                        description: A PersistentVolumeClaim in the workload's namespace. Replicas on several nodes
                          need ReadWriteMany.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                    required:
                    - claimName
                    type: object
                    description: Where downloads and compacted models are kept. Without it, each replica downloads
                      its own copy.
                  server:
                    properties:
                      args:
                        description: More options for `floorplan serve`.
                        items:
                          maxLength: 4096
                          type: string
                        maxItems: 64
                        type: array
                    type: object
                    description: Selects the built-in OpenAI-compatible server, behind the Service `<name>:8000`.
                      `template` is then merged over its pod, whose container is named `server`.
                  compaction:
                    properties:
                      targetFMA:
                        description: The share of the model's multiply-adds that is kept.
                        maximum: 0.99
                        minimum: 0.01
                        type: number
                        default: 0.5
                      targetSpeedup:
                        maximum: 100
                        minimum: 1.01
                        type: number
                        description: 'In place of `targetFMA`: how many times as fast as the original the model
                          should run. It is timed where the compaction runs, so give that a `partition` with as
                          many SMs as the replicas have.'
                      data:
                        description: 'Text like that which the model will see in service: a file or a folder, as
                          `pvc://claim/path`.'
                        maxLength: 1024
                        type: string
                        x-kubernetes-validations:
                        - message: should look like pvc://claim/path
                          rule: self.matches('^(pvc://[a-z0-9]([-.a-z0-9]*[a-z0-9])?/.+)$') && !('..' in self.split('/'))
                      maxLossIncrease:
                        maximum: 1000
                        minimum: 0
                        type: number
                        description: 'Nothing is deployed if the held-out loss rises by more: nats a token, or for
                          an embedder 1 - cosine with the mean vector taken out.'
                      steps:
                        description: Training steps in all.
                        maximum: 10000000
                        minimum: 1
                        type: integer
                        format: int32
                        default: 4000
                      partition:
                        description: 'What the compaction gets of one GPU, with no `maxSMs`. Absent: it runs on
                          CPUs.'
                        properties:
                          sms:
                            description: How many SMs, or `all` for a whole GPU. Rounded up to a multiple of 8 when
                              `clusterSize` is 4 or 8, and of 2 otherwise. Required unless `gpus` is set, as is
                              `memory`.
                            maxLength: 32
                            x-kubernetes-int-or-string: true
                            x-kubernetes-validations: *id001
                          memory:
                            description: GPU memory for the whole container, such as 16Gi. `all` takes all that
                              a GPU offers, and so leaves none for another replica.
                            maxLength: 32
                            x-kubernetes-int-or-string: true
                            x-kubernetes-validations: *id002
                          maxSMs:
                            maxLength: 32
                            x-kubernetes-int-or-string: true
                            x-kubernetes-validations: *id003
                            description: The most SMs that a replica runs on, or `all`. Beyond `sms`, which stay
                              its own, it borrows those that nobody holds and those that neighbours lend. With this
                              set, `sms` can change without a restart.
                          lend:
                            enum: *id004
                            type: string
                            description: 'When neighbours with `maxSMs` may run on this replica''s SMs: Never, which
                              is the default, WhenIdle, ForBursts or Always. ForBursts is WhenIdle, and also lets
                              a neighbour read a prompt there at any time.'
                          gpus:
                            maximum: 16
                            minimum: 1
                            type: integer
                            description: Whole GPUs of one node, in place of `sms` and `memory`. They run outside
                              MPS with no preload library, and the settings below, but for `container`, do nothing.
                            format: int32
                          clusterSize:
                            description: The largest thread-block cluster that the kernels launch. With 1 or 2,
                              SMs that large clusters cannot reach are usable too, and a larger launch fails. Ignored
                              on GPUs with no clusters.
                            enum: *id005
                            type: integer
                            format: int64
                            default: 8
                          affinity:
                            description: Spread balances the SMs over both sides and many GPCs, which is fastest
                              for ordinary kernels. OneSide keeps them on one side, or the replica waits.
                            enum: *id006
                            type: string
                            default: Spread
                          profile:
                            description: What the workload is bound by. Bandwidth replicas are kept on different
                              GPUs where there is room.
                            enum: *id007
                            type: string
                            default: Balanced
                          memoryTraffic:
                            description: Paced keeps fewer memory reads in flight. That slows this workload's streaming
                              kernels a little, and shortens its neighbours' waits for memory. Ignored on a whole
                              GPU.
                            enum: *id008
                            type: string
                            default: Full
                          container:
                            maxLength: 63
                            minLength: 1
                            type: string
                            description: The container that gets the partition. Needed when there are several; the
                              others see no GPU.
                        required: *id009
                        type: object
                        x-kubernetes-validations: *id010
                      template:
                        type: object
                        description: Merged over the compaction's pod, whose container is named `compaction`.
                        x-kubernetes-preserve-unknown-fields: true
                    required:
                    - data
                    type: object
                    x-kubernetes-validations:
                    - message: targetSpeedup takes the place of targetFMA, so leave that out
                      rule: '!has(self.targetSpeedup) || self.targetFMA == 0.5'
                    - message: targetSpeedup must be more than 1
                      rule: '!has(self.targetSpeedup) || self.targetSpeedup > 1.0'
                    - message: targetFMA must be more than 0
                      rule: self.targetFMA > 0.0
                    - message: a compaction does not borrow SMs, so leave partition.maxSMs out
                      rule: '!has(self.partition) || !has(self.partition.maxSMs)'
                    description: Shrinks the model before any replica gets it.
                required:
                - source
                type: object
                x-kubernetes-validations:
                - message: compaction needs storage for its result
                  rule: '!has(self.compaction) || has(self.storage)'
                description: A model to fetch, and perhaps compact. Replicas find its folder in FLOORPLAN_MODEL_PATH.
            required:
            - partition
            type: object
            x-kubernetes-validations:
            - rule: (has(self.model) && has(self.model.server)) || has(self.template)
              message: template is required, unless model.server is set
            - rule: (has(self.model) && has(self.model.server)) || !has(self.template) || (has(self.template) &&
                has(self.template.spec) && has(self.template.spec.containers))
              message: template.spec.containers is required
            - rule: '(has(self.model) && has(self.model.server)) || !(has(self.template) && has(self.template.spec)
                && has(self.template.spec.containers)) || (has(self.partition.container) ? self.template.spec.containers.exists(c,
                c.name == self.partition.container) : size(self.template.spec.containers) == 1)'
              message: partition.container must name the container that gets the GPU
            - message: progressDeadlineSeconds must be greater than minReadySeconds
              rule: self.progressDeadlineSeconds > self.minReadySeconds
          status:
            description: Written by the operator alone.
            properties:
              observedGeneration:
                description: The generation of the spec that the operator last acted on.
                type: integer
                format: int64
                default: 0
              replicas:
                description: Replicas that hold a partition and are not being removed.
                type: integer
                format: int64
                default: 0
              readyReplicas:
                description: Those of `replicas` whose pod is ready.
                type: integer
                format: int64
                default: 0
              availableReplicas:
                description: Those that have been ready for `minReadySeconds`.
                type: integer
                format: int64
                default: 0
              updatedReplicas:
                description: Those of `replicas` that were made from the current spec.
                type: integer
                format: int64
                default: 0
              selector:
                description: The label selector of the replicas' pods, for the scale subresource.
                type: string
                default: ''
              assignments:
                description: Each replica's pod, node, GPU and SM ids, for up to 100 replicas. A terminating replica
                  is listed until its SMs are free. Every pod has its own entry in the annotation floorplan.dev/allocation.
                items:
                  description: A copy of a ledger entry.
                  properties:
                    split:
                      description: The list in `spec.splits` that `groups` indexes, or `whole` for the entire GPU.
                      enum:
                      - aligned
                      - fine
                      - whole
                      type: string
                    groups:
                      description: Indices into that list. Those that a resize has added come last. Empty for `whole`.
                      items:
                        minimum: 0
                        type: integer
                        maximum: 1023
                        format: int32
                      maxItems: 1024
                      type: array
                    sms:
                      description: The SM ids of those groups, sorted.
                      items:
                        minimum: 0
                        type: integer
                        maximum: 1023
                        format: int32
                      maxItems: 1024
                      type: array
                    memoryBytes:
                      description: The limit for the whole container.
                      minimum: 0
                      type: integer
                      maximum: 9007199254740991
                      format: int64
                    profile:
                      description: What the tenant is bound by.
                      enum:
                      - Balanced
                      - Compute
                      - Bandwidth
                      type: string
                      default: Balanced
                    borrowing:
                      description: Absent for a tenant that runs on its own SMs only.
                      properties:
                        maxSMs:
                          description: The most SMs that it runs on, its own included. cuBLAS sizes its kernels
                            for this many.
                          maximum: 1024
                          minimum: 1
                          type: integer
                          format: int32
                        leastSMs:
                          description: The SMs that it started with. Other kernels are sized for this many, so it
                            never has fewer.
                          maximum: 1024
                          minimum: 1
                          type: integer
                          format: int32
                        priority:
                          description: On SMs that tenants share, the waiting blocks of a Normal one start before
                            those of a Low one.
                          enum:
                          - Normal
                          - Low
                          type: string
                          default: Low
                      required:
                      - maxSMs
                      - leastSMs
                      type: object
                    affinity:
                      type: string
                      description: Only beside `borrowing`, for a tenant that must stay on its side when it is moved.
                      enum:
                      - OneSide
                    lend:
                      enum:
                      - Never
                      - WhenIdle
                      - ForBursts
                      - Always
                      type: string
                      description: When neighbours may run on these SMs. Absent means never.
                    id:
                      description: Random, and never reused.
                      type: string
                    namespace:
                      description: The namespace of the workload and its pod.
                      type: string
                    workload:
                      description: The InferenceWorkload's name. For other pods their controller, such as deployment/chat
                        or pod/trial.
                      type: string
                    pod:
                      description: The pod's name. A replica's is never reused.
                      type: string
                    podUID:
                      type: string
                      description: Added once the pod exists.
                    fingerprint:
                      description: The layout for which the groups were chosen.
                      type: string
                    epoch:
                      type: string
                      description: '`spec.epoch` when the share was given.'
                    revision:
                      type: string
                      description: A hash of the workload's spec from which the pod is made.
                    purpose:
                      type: string
                      description: Absent for a replica.
                      enum:
                      - Compaction
                    gpus:
                      items:
                        minimum: 0
                        type: integer
                        maximum: 1023
                        format: int32
                      maxItems: 16
                      type: array
                      description: 'Only for whole GPUs outside MPS: the indices of all that the pod has on this
                        node. Each of their ledgers has an entry with this id.'
                    node:
                      description: The node of the replica's GPU.
                      type: string
                    gpu:
                      description: The name of the GPU's GPUTopology.
                      type: string
                  required:
                  - split
                  - groups
                  - sms
                  - memoryBytes
                  - id
                  - namespace
                  - workload
                  - pod
                  - fingerprint
                  - node
                  - gpu
                  type: object
                type: array
              partitions:
                items:
                  type: string
                type: array
                description: The same for people, a line each. With the chart value operator.briefStatus it takes
                  the place of `assignments`.
              model:
                properties:
                  path:
                    description: The model's folder on the claim. A compacted one has `report.json` and `report.png`
                      in it.
                    pattern: ^floorplan/[0-9a-f]{32}$
                    type: string
                  commit:
                    maxLength: 64
                    type: string
                    description: The hub commit that `revision` stood for.
                  fmaKept:
                    type: number
                    description: The share of the multiply-adds that is left.
                  lossIncrease:
                    type: number
                    description: The rise in held-out loss.
                  speedup:
                    type: number
                    description: Of one pass over a large batch, on the hardware that the compaction ran on.
                  request:
                    description: A hash of the `spec.model` that this was made for.
                    type: string
                  claimName:
                    description: The claim that holds it.
                    type: string
                  export:
                    description: '`native` is for the built-in server, `stock` for other images, and `original`
                      is not compacted.'
                    enum:
                    - native
                    - stock
                    - original
                    type: string
                required:
                - path
                - request
                - claimName
                - export
                type: object
                description: The last model that was prepared and passed its gate, which is the one that replicas
                  get.
              compaction:
                properties:
                  phase:
                    description: preparing, learn, pressure, recover or exporting.
                    maxLength: 32
                    type: string
                  step:
                    description: Training steps done.
                    maximum: 1000000000
                    minimum: 0
                    type: integer
                    format: int32
                  steps:
                    description: Training steps in all.
                    maximum: 1000000000
                    minimum: 0
                    type: integer
                    format: int32
                required:
                - phase
                - step
                - steps
                type: object
                description: How far a running compaction has come.
              rollout:
                properties:
                  revision:
                    type: string
                    description: The hash of the current spec, which its pods have as the label floorplan.dev/revision.
                      Absent while the spec is invalid or its model is being prepared.
                  number:
                    type: integer
                    description: The number of that revision in the workload's history.
                    format: int64
                  stableRevision:
                    type: string
                    description: The last revision that served alone. Its replicas are made again while a rollout
                      relies on them.
                  stableReplicas:
                    description: How many of those are kept up.
                    type: integer
                    format: int64
                    default: 0
                  mostReplicasDone:
                    type: integer
                    description: The most replicas that have been up to date and available at once in this rollout.
                    format: int64
                  lastProgressTime:
                    type: string
                    description: When that last rose, or the rollout began. Both are absent once it is complete.
                type: object
                description: The revisions in use, and how the change from one to the other goes.
              conditions:
                description: 'Ready: all replicas are. Placed: all have a GPU, or why not. Progressing: False when
                  stuck. RolledOut: all are up to date and available, which is what a pipeline waits for. Confined:
                  no node has seen a pod refused, outside its partition or without its GPU. Compacted: the model
                  of the current spec is on its claim.'
                items:
                  properties:
                    type:
                      description: Ready, Progressing, RolledOut, Placed, Confined or Compacted.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: One CamelCase word for the cause.
                      type: string
                    message:
                      description: The cause in full.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that this was decided for.
                      type: integer
                      format: int64
                    lastTransitionTime:
                      description: When `status` last changed.
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
            type: object
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 63
          message: name may have at most 63 characters
        - rule: '!has(self.spec.model) || !has(self.spec.model.server) || self.metadata.name.matches(''^[a-z][-a-z0-9]*$'')'
          message: 'with model.server the name is a Service''s too: it must start with a letter, and have no dot'
{{- end }}
