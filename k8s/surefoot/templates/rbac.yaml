{{- $name := include "surefoot.name" . }}
{{- range list $name (printf "%s-head" $name) (printf "%s-worker" $name) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ . }}
  labels: {{- include "surefoot.labels" $ | nindent 4 }}
  annotations: {{ toJson $.Values.serviceAccountAnnotations }}
{{- end }}
---
# Only Ray's autoscaler, in the head's pod, talks to Kubernetes.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-autoscaler
  labels: {{- include "surefoot.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list]
  - apiGroups: [ray.io]
    resources: [rayclusters]
    resourceNames: [{{ $name }}-ray]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-autoscaler
  labels: {{- include "surefoot.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-autoscaler}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-head, namespace: {{ .Release.Namespace | quote }}}
