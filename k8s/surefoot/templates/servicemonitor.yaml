{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "surefoot.name" . }}
  labels:
    {{- include "surefoot.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "surefoot.selector" . | nindent 6 }}
      app.kubernetes.io/name: surefoot
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      authorization:
        type: Bearer
        credentials:
          name: {{ .Values.serviceMonitor.tokenSecret | default (include "surefoot.serverSecret" .) }}
          key: token
{{- end }}
