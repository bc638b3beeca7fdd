{{- $real := not .Values.node.recordedChips }}
{{- $handover := ternary (.Values.node.handover | default "runtime") "runtime" $real }}
{{- $cdi := and .Values.node.cdi $real (eq $handover "runtime") }}
{{- $driver := eq $handover "driverRoot" }}
{{- if and $driver (not (include "floorplan.mountsDriver" .)) }}
{{- fail "node.handover=driverRoot needs node.driverRoot, the host folder that holds the driver" }}
{{- end }}
{{- include "floorplan.nodeAccount" (list . "deviceplugin" `
- {apiGroups: [floorplan.dev], resources: [gputopologies], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [pods], verbs: [get]}
`) }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: floorplan-deviceplugin
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "floorplan.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "floorplan.selector" "deviceplugin" | nindent 6 }}
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 25%}}
  template:
    metadata: {{- include "floorplan.nodePodMetadata" (list . "deviceplugin" dict) | nindent 6 }}
    spec:
      serviceAccountName: floorplan-deviceplugin
      {{- include "floorplan.onGpuNodes" . | nindent 6 }}
      {{- if include "floorplan.selinux" . }}
      # Tenants may use only files of this type. Files made later inherit it from their folder.
      initContainers:
        - name: label-state
          {{- include "floorplan.nodeImage" . | nindent 10 }}
          command: [chcon, --recursive, "system_u:object_r:container_file_t:s0", {{ quote .Values.node.stateDir }}]
          env: {{- include "floorplan.nodeEnvironment" (list . false) | nindent 12 }}
          {{- include "floorplan.nodeSecurity" (list . true) | nindent 10 }}
          resources: {{ toJson .Values.node.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts: {{- include "floorplan.nodeMounts" . | nindent 12 }}
      {{- end }}
      containers:
        - name: deviceplugin
          {{- include "floorplan.nodeImage" . | nindent 10 }}
          command: [python, -m, floorplan_deviceplugin]
          args:
            {{- include "floorplan.nodeArguments" . | nindent 12 }}
            - --port=8080
            - --kubelet-root=/kubelet
            {{- with .Values.node.deviceKind }}
            - {{ printf "--device-kind=%s" . | quote }}
            {{- end }}
            {{- if $real }}
            - --host-dev=/host/dev
            {{- end }}
            {{- if $driver }}
            - {{ include "floorplan.driverArgument" . }}
            - {{ printf "--host-driver-root=%s" .Values.node.driverRoot | quote }}
            {{- else if eq $handover "volumeMounts" }}
            - --request-by-mount
            {{- end }}
            {{- if $cdi }}
            - --cdi-dir=/cdi/static
            - --cdi-dir=/cdi/dynamic
            {{- end }}
          env: {{- include "floorplan.nodeEnvironment" (list . false) | nindent 12 }}
          {{- include "floorplan.nodeProbes" . | nindent 10 }}
          {{- include "floorplan.nodeSecurity" (list . false) | nindent 10 }}
          resources: {{ toJson .Values.node.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            {{- include "floorplan.nodeMounts" . | nindent 12 }}
            - {name: device-plugins, mountPath: /kubelet/device-plugins}
            - {name: pod-resources, mountPath: /kubelet/pod-resources, readOnly: true}
            {{- if $driver }}{{ include "floorplan.driverMount" . | nindent 12 }}{{ end }}
            {{- if $real }}
            - {name: dev, mountPath: /host/dev, readOnly: true}
            {{- end }}
            {{- if $cdi }}
            - {name: cdi-static, mountPath: /cdi/static, readOnly: true}
            - {name: cdi-dynamic, mountPath: /cdi/dynamic, readOnly: true}
            {{- end }}
      volumes:
        {{- include "floorplan.nodeVolumes" . | nindent 8 }}
        {{- if $driver }}{{ include "floorplan.driverVolume" . | nindent 8 }}{{ end }}
        # The kubelet has this folder built in: its --root-dir moves only the next one.
        - {name: device-plugins, hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}}
        - {name: pod-resources, hostPath: {path: {{ printf "%s/pod-resources" .Values.node.kubeletRoot | clean | quote }}, type: Directory}}
        {{- if $real }}
        # Only to see which device nodes exist.
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        {{- end }}
        {{- if $cdi }}
        - {name: cdi-static, hostPath: {path: /etc/cdi, type: DirectoryOrCreate}}
        - {name: cdi-dynamic, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
        {{- end }}
