{{- if include "floorplan.installsCrds" . }}
# Generated from the models by `python -m floorplan_core.api`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gputopologies.floorplan.dev
  labels: {{- include "floorplan.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false
spec:
  group: floorplan.dev
  scope: Cluster
  names:
    kind: GPUTopology
    listKind: GPUTopologyList
    plural: gputopologies
    singular: gputopology
    shortNames:
    - gputopo
    categories:
    - floorplan
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Node
      type: string
      jsonPath: .spec.node
      priority: 0
    - name: Product
      type: string
      jsonPath: .spec.product
      priority: 0
    - name: GPCs
      type: string
      jsonPath: .status.smsPerGPC
      priority: 0
    - name: Sides
      type: string
      jsonPath: .status.smsPerSide
      priority: 0
    - name: Free SMs
      type: integer
      jsonPath: .status.freeSMs
      priority: 0
    - name: Free Memory
      type: string
      jsonPath: .status.freeMemory
      priority: 0
    - name: Fingerprint
      type: string
      jsonPath: .spec.fingerprint
      priority: 0
    - name: Source
      type: string
      jsonPath: .spec.source
      priority: 0
    - name: Health
      type: string
      jsonPath: ..['status','spec'].health.state
      priority: 0
    - name: Reason
      type: string
      jsonPath: ..['status','spec'].health.reason
      priority: 1
    - name: Driver
      type: string
      jsonPath: .spec.driverVersion
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 1
    schema:
      openAPIV3Schema:
        description: 'One GPU: its measured layout, and the ledger of who holds which of its SMs.'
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
            description: Written by the GPU's node. A GPU that could not be probed has no layout, and `health` says
              why.
            properties:
              node:
                description: The node that holds the GPU.
                maxLength: 253
                minLength: 1
                type: string
              index:
                description: The GPU's index on its node, as NVML counts.
                minimum: 0
                type: integer
                maximum: 1023
                format: int32
              uuid:
                description: The GPU's UUID.
                maxLength: 253
                minLength: 1
                type: string
              product:
                description: The product name, as the driver gives it.
                maxLength: 253
                minLength: 1
                type: string
              computeCapability:
                description: Such as 9.0.
                type: string
              driverVersion:
                description: The driver under which the layout was measured.
                type: string
              memoryBytes:
                description: The GPU's total memory.
                minimum: 0
                type: integer
                maximum: 9007199254740991
                format: int64
              source:
                description: Recorded layouts are replayed from a file and say nothing of the node's hardware.
                enum:
                - Probed
                - Recorded
                type: string
              gpcs:
                description: The GPCs, ordered by their lowest SM. On a GPU with no clusters, one entry a side.
                items:
                  description: A cluster of SMs.
                  properties:
                    side:
                      description: The L2 and HBM partition that this GPC is near. Side 0 holds SM 0.
                      maximum: 1
                      minimum: 0
                      type: integer
                      format: int32
                    sms:
                      description: The SMs that thread-block clusters can use.
                      items:
                        minimum: 0
                        type: integer
                        maximum: 1023
                        format: int32
                      maxItems: 1024
                      minItems: 1
                      type: array
                  required:
                  - side
                  - sms
                  type: object
                maxItems: 64
                type: array
              lonePairs:
                description: Pairs that only clusters of 1 or 2 can use.
                items:
                  description: A pair of SMs outside every large thread-block cluster.
                  properties:
                    sms:
                      description: Two SMs that never join a cluster larger than 2.
                      items:
                        minimum: 0
                        type: integer
                        maximum: 1023
                        format: int32
                      maxItems: 2
                      minItems: 2
                      type: array
                    side:
                      description: The side that the pair is near.
                      maximum: 1
                      minimum: 0
                      type: integer
                      format: int32
                    gpc:
                      minimum: 0
                      type: integer
                      description: Index into `gpcs`. Absent when the measurement was not clear.
                      maximum: 1023
                      format: int32
                  required:
                  - sms
                  - side
                  type: object
                maxItems: 512
                type: array
              splits:
                properties:
                  aligned:
                    description: The driver's groups of 8 SMs of one GPC, in its order. Empty on a GPU with no clusters.
                    items:
                      items:
                        minimum: 0
                        type: integer
                        maximum: 1023
                        format: int32
                      maxItems: 1024
                      minItems: 1
                      type: array
                    maxItems: 1024
                    type: array
                  fine:
                    description: 'The driver''s smallest groups, in its order: pairs on Hopper.'
                    items:
                      items:
                        minimum: 0
                        type: integer
                        maximum: 1023
                        format: int32
                      maxItems: 1024
                      minItems: 1
                      type: array
                    maxItems: 1024
                    type: array
                type: object
                description: The groups from which the driver builds partitions.
              sideHash:
                properties:
                  granuleBytes:
                    description: The length of a run of addresses that is near one side.
                    minimum: 1
                    type: integer
                    format: int64
                  bits:
                    description: Address bits whose parity gives the side within a 2 MiB page, up to one bit a page.
                    items:
                      minimum: 0
                      type: integer
                      maximum: 63
                      format: int32
                    maxItems: 64
                    type: array
                required:
                - granuleBytes
                - bits
                type: object
                description: How addresses map to sides. Absent on a GPU with one side, or when no parity fits.
              latencyCycles:
                properties:
                  l2Local:
                    description: An atomic that hits the near L2.
                    type: integer
                    format: int64
                  l2Remote:
                    type: integer
                    description: An atomic that hits the far L2. Absent on a GPU with one side.
                    format: int64
                  hbmLocal:
                    type: integer
                    description: A load from near memory.
                    format: int64
                  hbmRemote:
                    type: integer
                    description: A load from far memory. Absent on a GPU with one side.
                    format: int64
                required:
                - l2Local
                type: object
                description: Median latencies in SM clock cycles.
              numaNode:
                minimum: 0
                type: integer
                description: The NUMA node of the GPU's PCIe slot. Absent if the host does not say.
                maximum: 1023
                format: int32
              links:
                items:
                  description: An NVLink connection to another GPU of the node, direct or through a switch.
                  properties:
                    gpu:
                      description: The other GPU's index.
                      minimum: 0
                      type: integer
                      maximum: 1023
                      format: int32
                    lanes:
                      description: How many links carry it.
                      maximum: 1024
                      minimum: 1
                      type: integer
                      format: int32
                  required:
                  - gpu
                  - lanes
                  type: object
                maxItems: 64
                type: array
                description: The GPUs that it reaches over NVLink. Absent when there is none.
              fingerprint:
                type: string
                description: A short hash of product and layout; equal for equal layouts.
              epoch:
                type: string
                description: 'Changes whenever running tenants lose the GPU: its MPS daemon restarted, or the GPU
                  or its driver was replaced. Absent on recorded chips.'
              health:
                properties:
                  state:
                    description: Only a Healthy GPU takes new replicas.
                    enum:
                    - Healthy
                    - Unhealthy
                    - Unsupported
                    type: string
                    default: Healthy
                  reason:
                    type: string
                    description: One CamelCase word, such as MIGEnabled or ProbeInconsistent.
                  message:
                    type: string
                    description: What was seen, and what to do about it.
                type: object
                description: Whether the GPU can be used.
                default:
                  state: Healthy
              findings:
                items:
                  description: Something that the node saw of one tenant's confinement.
                  properties:
                    podUID:
                      description: The tenant's pod.
                      maxLength: 253
                      type: string
                    reason:
                      description: 'Held: a process went round the preload library and is confined all the same.
                        Refused: one was stopped before it used the GPU. Unconfined: one used the GPU outside the
                        partition. NoGPU: the container runtime gave the container no driver.'
                      maxLength: 63
                      type: string
                    message:
                      description: Which process, and what to do about it.
                      maxLength: 1024
                      type: string
                  required:
                  - podUID
                  - reason
                  - message
                  type: object
                maxItems: 256
                type: array
                description: At most one for each tenant, kept while its pod lasts. Absent when there is none.
              pinned:
                items:
                  maxLength: 253
                  minLength: 1
                  type: string
                maxItems: 256
                type: array
                description: The ids of the ledger entries whose tenants keep some work on the SMs that they started
                  with, and so are never moved. Absent when there is none.
            required:
            - node
            - index
            - uuid
            - product
            - computeCapability
            - driverVersion
            - memoryBytes
            - source
            type: object
            x-kubernetes-validations:
            - message: node and index cannot change
              rule: self.node == oldSelf.node && self.index == oldSelf.index
          status:
            description: Written by the operator alone.
            properties:
              assignments:
                description: 'The ledger: every share of this GPU that is held.'
                items:
                  description: A share and the pod that holds it.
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
                  type: object
                maxItems: 256
                type: array
              health:
                description: Overrides `spec.health`, which a silent node cannot correct. Absent while that holds.
                properties:
                  state:
                    description: 'Unknown: nothing vouches for the GPU any more. Cordoned: its node takes no new
                      pods.'
                    enum:
                    - Unknown
                    - Cordoned
                    type: string
                  reason:
                    description: NodeNotReady, NodeMissing, Unwatched or NodeCordoned.
                    type: string
                  message:
                    description: What was seen, and what to do about it.
                    type: string
                required:
                - state
                - reason
                - message
                type: object
              smsPerGPC:
                type: string
                description: 'For display: the GPCs'' sizes, with the lone pairs whose GPC is known, such as 16x6+18x2.'
              smsPerSide:
                type: string
                description: 'For display: the sides'' sizes, such as 66/66.'
              freeSMs:
                type: integer
                description: 'For display: the SMs that no entry holds.'
                format: int64
              freeMemory:
                type: string
                description: 'For display: the memory that replicas can still ask for, rounded down.'
            type: object
{{- end }}
