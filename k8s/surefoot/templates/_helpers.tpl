{{/* Short enough for the names that KubeRay builds on it. */}}
{{- define "surefoot.name" -}}
{{- $name := ternary .Release.Name (printf "%s-surefoot" .Release.Name) (contains "surefoot" .Release.Name) -}}
{{- if gt (len $name) 40 -}}
{{- printf "%s-%s" (trunc 33 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end }}

{{/* On every pod. `app.kubernetes.io/name` is left out because KubeRay selects by its own. */}}
{{- define "surefoot.selector" -}}
app.kubernetes.io/part-of: surefoot
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "surefoot.labels" -}}
{{ include "surefoot.selector" . }}
app.kubernetes.io/name: surefoot
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "surefoot.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "surefoot.serverSecret" -}}
{{ .Values.server.existingSecret | default (include "surefoot.name" .) }}
{{- end }}

{{- define "surefoot.raySecret" -}}
{{ .Values.ray.existingSecret | default (printf "%s-ray-token" (include "surefoot.name" .)) }}
{{- end }}

{{/* Empty with SQLite. */}}
{{- define "surefoot.databaseSecret" -}}
{{- if .Values.database.existingSecret -}}
{{ .Values.database.existingSecret }}
{{- else if .Values.database.url -}}
{{ include "surefoot.name" . }}-database
{{- end -}}
{{- end }}

{{/* The enabled worker groups with their defaults and Ray labels filled in, as JSON. */}}
{{- define "surefoot.groups" -}}
{{- $groups := dict -}}
{{- range $name, $given := .Values.workerGroups -}}
{{- $group := deepCopy $.Values.workerDefaults -}}
{{- range $key, $value := $given }}{{ $_ := set $group $key $value }}{{ end -}}
{{- if $group.enabled -}}
{{- if gt (int $group.minReplicas) (int $group.maxReplicas) -}}
{{- fail (printf "workerGroups.%s: minReplicas is more than maxReplicas" $name) -}}
{{- end -}}
{{- $labels := merge (dict "ray.io/node-group" $name) $group.labels -}}
{{- with $group.accelerator }}{{ $_ := set $labels "ray.io/accelerator-type" . }}{{ end -}}
{{- $_ := set $groups $name (set $group "labels" $labels) -}}
{{- end -}}
{{- end -}}
{{- if not $groups }}{{ fail "workerGroups: at least one must be enabled" }}{{ end -}}
{{- toJson $groups -}}
{{- end }}

{{/* What all pods have in common. Takes the chart's context and one part's values. */}}
{{- define "surefoot.pod" -}}
{{- $ := index . 0 -}}
{{- $part := index . 1 -}}
# Kubernetes would set SUREFOOT_PORT to the address of a Service named surefoot.
enableServiceLinks: false
securityContext: {{ toJson $.Values.podSecurityContext }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- range $key := list "runtimeClassName" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- with get $part $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* A container's `env` and `envFrom`. Takes the chart's context, then maps; the last one wins. */}}
{{- define "surefoot.env" -}}
{{- $ := first . -}}
{{- $all := dict -}}
{{- range rest . }}{{ range $name, $value := . }}{{ $_ := set $all $name $value }}{{ end }}{{ end -}}
{{- with $.Values.storage.existingSecret -}}
envFrom:
  - secretRef: {name: {{ . | quote }}}
{{ end -}}
env:
  {{- range $name, $value := $all }}
  - name: {{ $name | quote }}
    {{- if kindIs "map" $value }}
    valueFrom: {{ hasKey $value "fieldRef" | ternary $value (dict "secretKeyRef" $value) | toJson }}
    {{- else }}
    value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
    {{- end }}
  {{- end }}
{{- end }}

{{- define "surefoot.storageVolume" -}}
{{- if not .Values.storage.url -}}
- name: storage
  persistentVolumeClaim:
    claimName: {{ .Values.storage.volume.existingClaim | default (printf "%s-storage" (include "surefoot.name" .)) }}
{{- end -}}
{{- end }}

{{- define "surefoot.storageMount" -}}
{{- if not .Values.storage.url -}}
- {name: storage, mountPath: /var/lib/surefoot/storage}
{{- end -}}
{{- end }}
