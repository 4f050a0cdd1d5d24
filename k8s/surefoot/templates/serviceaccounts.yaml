{{- $name := include "surefoot.name" . }}
{{- /* KubeRay binds its own Role, for the autoscaler, to the head's account. */}}
{{- range list $name (printf "%s-head" $name) (printf "%s-worker" $name) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ . }}
  labels: {{- include "surefoot.labels" $ | nindent 4 }}
  annotations: {{ toJson $.Values.serviceAccountAnnotations }}
{{- end }}
