{{- $name := include "surefoot.name" . }}
{{- $database := include "surefoot.databaseSecret" . }}
{{- if and (not $database) (gt (int .Values.server.replicas) 1) }}
{{- fail "server.replicas: more than one needs PostgreSQL; set database.url or database.existingSecret" }}
{{- end }}
{{- $groups := list }}
{{- $gpu := 0 }}
{{- range $group, $each := include "surefoot.groups" . | fromJson }}
{{- $groups = append $groups (dict "name" $group "max_nodes" $each.maxReplicas "cpus" $each.cpus "gpus" $each.gpus "labels" $each.labels) }}
{{- if $each.gpus }}{{ $gpu = 1 }}{{ end }}
{{- end }}
{{- $secret := include "surefoot.serverSecret" . }}
{{- $env := dict
  "RAY_AUTH_MODE" "token"
  "RAY_AUTH_TOKEN" (dict "name" (include "surefoot.raySecret" .) "key" "auth_token")
  "RAY_USAGE_STATS_ENABLED" "0"
  "SUREFOOT_DEFAULT_GPU" $gpu
  "SUREFOOT_NODE_GROUPS" (toJson $groups)
  "SUREFOOT_SECRET_KEY" (dict "name" $secret "key" "secret-key")
  "SUREFOOT_STORAGE" (.Values.storage.url | default "/var/lib/surefoot/storage")
  "SUREFOOT_TOKEN" (dict "name" $secret "key" "token")
}}
{{- with $database }}{{ $_ := set $env "SUREFOOT_DATABASE" (dict "name" . "key" "url") }}{{ end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "surefoot.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.server.replicas }}
  {{- if not $database }}
  strategy:
    type: Recreate  # the volume, and the home folder on it, take one server at a time
  {{- end }}
  selector:
    matchLabels:
      {{- include "surefoot.selector" . | nindent 6 }}
      app.kubernetes.io/component: server
  template:
    metadata:
      labels:
        {{- include "surefoot.selector" . | nindent 8 }}
        app.kubernetes.io/component: server
      annotations:
        # A new URL restarts the server. The hash is too short to tell a guessed password right.
        surefoot/database: {{ sha256sum .Values.database.url | trunc 4 | quote }}
        {{- with .Values.server.annotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: false
      {{- include "surefoot.pod" (list . .Values.server) | nindent 6 }}
      containers:
        - name: server
          image: {{ include "surefoot.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - surefoot
            - server
            - --home=/var/lib/surefoot/home
            - --host=0.0.0.0
            - --port=8470
            - --ray-address={{ $name }}-ray-head-svc:6379
          {{- include "surefoot.env" (list . $env .Values.env .Values.server.env) | nindent 10 }}
          ports:
            - {name: http, containerPort: 8470}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 300  # a new version migrates the database first
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120  # while Ray's head is replaced, users can still read why
          resources: {{ toJson .Values.server.resources }}
          securityContext: {{ merge (dict "readOnlyRootFilesystem" true) .Values.securityContext | toJson }}
          volumeMounts:
            - {name: home, mountPath: /var/lib/surefoot/home}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- include "surefoot.storageMount" . | nindent 12 }}
      volumes:
        - name: home
          {{- if $database }}
          emptyDir: {}
          {{- else }}
          persistentVolumeClaim:
            claimName: {{ .Values.database.volume.existingClaim | default (printf "%s-home" $name) }}
          {{- end }}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 512Mi}}
        {{- include "surefoot.storageVolume" . | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "surefoot.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "surefoot.selector" . | nindent 4 }}
    app.kubernetes.io/component: server
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
