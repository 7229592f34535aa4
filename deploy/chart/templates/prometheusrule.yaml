{{- if .Values.alertRules.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml .Values.alertRules.labels | nindent 4 }}
spec: {{- .Files.Get "prometheus-rules.yaml" | trim | nindent 2 }}
{{- end }}
