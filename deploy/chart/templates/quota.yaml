{{- $class := .Values.priorityClassName | default "" }}
{{- if and (hasPrefix "system-" $class) (contains "-gke" .Capabilities.KubeVersion.Version) -}}
# GKE admits a critical pod only in a namespace that has a quota for its class.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ .Release.Name }}-critical-pods
  namespace: {{ .Release.Namespace }}
spec:
  hard: {pods: "100000"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ $class }}]}
{{- end }}
