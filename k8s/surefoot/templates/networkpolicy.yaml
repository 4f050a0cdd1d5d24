{{- if .Values.networkPolicy.enabled }}
# Ray and the workers' gradients use ports of their own choosing, the server's pod included.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "surefoot.name" . }}-private
  labels: {{- include "surefoot.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "surefoot.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "surefoot.selector" . | nindent 14 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "surefoot.name" . }}-api
  labels: {{- include "surefoot.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "surefoot.selector" . | nindent 6 }}
      app.kubernetes.io/component: server
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {protocol: TCP, port: 8470}
      {{- with .Values.networkPolicy.apiFrom }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
