{{- $name := include "surefoot.name" . }}
{{- if not .Values.server.existingSecret }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace $name | dig "data" dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "surefoot.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep  # jobs' secrets in the database cannot be read without it
data:
  token: {{ get $kept "token" | default (randAlphaNum 48 | b64enc) | quote }}
  secret-key: {{ get $kept "secret-key" | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
{{- if not .Values.ray.existingSecret }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace (include "surefoot.raySecret" .) | dig "data" dict }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "surefoot.raySecret" . }}
  labels: {{- include "surefoot.labels" . | nindent 4 }}
data:
  auth_token: {{ get $kept "auth_token" | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
{{- if and .Values.database.url (not .Values.database.existingSecret) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "surefoot.databaseSecret" . }}
  labels: {{- include "surefoot.labels" . | nindent 4 }}
data:
  url: {{ b64enc .Values.database.url | quote }}
{{- end }}
