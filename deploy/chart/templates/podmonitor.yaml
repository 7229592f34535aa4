{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml .Values.podMonitor.labels | nindent 4 }}
spec:
  selector:
    matchLabels: {app: imgverify}
  podMetricsEndpoints:
    - port: metrics
      # So that an alert names the node, and not the pod's address.
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
{{- end }}
