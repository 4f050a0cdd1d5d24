{{- $claims := dict }}
{{- if not (include "surefoot.databaseSecret" .) }}
{{- $_ := set $claims "home" (merge (dict "mode" "ReadWriteOnce") .Values.database.volume) }}
{{- end }}
{{- if not .Values.storage.url }}
{{- $_ := set $claims "storage" (merge (dict "mode" "ReadWriteMany") .Values.storage.volume) }}
{{- end }}
{{- range $use, $claim := $claims }}
{{- if not $claim.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "surefoot.name" $ }}-{{ $use }}
  labels: {{- include "surefoot.labels" $ | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ $claim.mode }}]
  {{- with $claim.storageClass }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests:
      storage: {{ $claim.size }}
{{- end }}
{{- end }}
