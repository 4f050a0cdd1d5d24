{{- $name := include "surefoot.name" . }}
{{- /* The autoscaler writes to the list of groups, which can only be applied whole. */}}
{{- $live := dict }}
{{- if .Capabilities.APIVersions.Has "ray.io/v1" }}
{{- range lookup "ray.io/v1" "RayCluster" .Release.Namespace (printf "%s-ray" $name) | dig "spec" "workerGroupSpecs" list }}
{{- $_ := set $live .groupName . }}
{{- end }}
{{- end }}
{{- $groups := include "surefoot.groups" . | fromJson }}
{{- $pods := dict }}
{{- range lookup "v1" "Pod" .Release.Namespace "" | dig "items" list }}
{{- $labels := dig "metadata" "labels" dict . }}
{{- if and (eq (get $labels "ray.io/cluster") (printf "%s-ray" $name)) (eq (get $labels "ray.io/node-type") "worker") }}
{{- $group := get $labels "ray.io/group" }}
{{- $_ := set $pods $group (add1 (get $pods $group | default 0)) }}
{{- end }}
{{- end }}
{{- $remedy := "Pause or shrink the jobs there, lower minReplicas, and upgrade once the idle pods have gone" }}
{{- range $group, $now := $live }}
{{- $count := get $pods $group | default 0 }}
{{- if not (hasKey $groups $group) }}
{{- if or $count $now.replicas }}
{{- fail (printf "workerGroups.%s still has pods, and dropping, renaming or disabling it would stop all autoscaling. %s" $group $remedy) }}
{{- end }}
{{- else }}
{{- $most := int (get $groups $group).maxReplicas }}
{{- if and (lt $most (int $count)) (lt $most (int $now.maxReplicas)) }}
{{- fail (printf "workerGroups.%s has %d pods, and a maxReplicas of %d would end some without a drain. %s" $group $count $most $remedy) }}
{{- end }}
{{- end }}
{{- end }}
{{- /* On SIGTERM Ray marks the node as draining, and waits this long for its actors to leave. */}}
{{- $env := dict "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S" .Values.ray.drainSeconds "RAY_USAGE_STATS_ENABLED" "0" "RAY_USAGE_STATS_REPORT_URL" "disabled" }}
{{- /* Ray would find its own address by the route to a public one. */}}
{{- $_ := set $env "POD_IP" (dict "fieldRef" (dict "fieldPath" "status.podIP")) }}
{{- $grace := add .Values.ray.drainSeconds 15 }}
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ $name }}-ray
  labels: {{- include "surefoot.labels" . | nindent 4 }}
spec:
  rayVersion: {{ .Values.ray.version | quote }}
  authOptions:
    mode: token
    secretName: {{ include "surefoot.raySecret" . }}
  upgradeStrategy:
    type: None  # running pods stay as they are, so jobs train on through an upgrade
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    # Kubernetes restarts nothing in this pod, and as process 1 the autoscaler would ignore SIGTERM.
    command: [tini, -g, --, bash, -c]
    args:
      - >-
        while true; do
        ray kuberay-autoscaler --cluster-name "$RAY_CLUSTER_NAME" --cluster-namespace "$RAY_CLUSTER_NAMESPACE";
        sleep 5; done
    idleTimeoutSeconds: {{ .Values.ray.idleTimeoutSeconds }}
    imagePullPolicy: {{ .Values.image.pullPolicy }}
    securityContext: {{ toJson .Values.securityContext }}
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # so that no worker runs beside the autoscaler's credentials
      num-gpus: "0"
      node-ip-address: $POD_IP
      object-store-memory: "268435456"
    template:
      metadata:
        labels:
          {{- include "surefoot.selector" . | nindent 10 }}
          app.kubernetes.io/component: ray-head
        annotations:
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
          karpenter.sh/do-not-disrupt: "true"
          {{- with .Values.ray.head.annotations }}{{ toYaml . | nindent 10 }}{{ end }}
      spec:
        serviceAccountName: {{ $name }}-head
        restartPolicy: Never
        terminationGracePeriodSeconds: {{ $grace }}
        {{- include "surefoot.pod" (list . .Values.ray.head) | nindent 8 }}
        containers:
          - name: ray
            image: {{ include "surefoot.image" . }}
            imagePullPolicy: {{ .Values.image.pullPolicy }}
            {{- include "surefoot.env" (list . $env .Values.env) | nindent 12 }}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            resources: {{ toJson .Values.ray.head.resources }}
            securityContext: {{ toJson .Values.securityContext }}
            {{- with include "surefoot.storageMount" . }}
            volumeMounts: {{- . | nindent 14 }}
            {{- end }}
        {{- with include "surefoot.storageVolume" . }}
        volumes: {{- . | nindent 10 }}
        {{- end }}
  workerGroupSpecs:
    {{- range $group, $each := $groups }}
    {{- $now := get $live $group | default dict }}
    - groupName: {{ $group | quote }}
      replicas: {{ get $now "replicas" | default 0 | max $each.minReplicas | min $each.maxReplicas }}
      minReplicas: {{ int $each.minReplicas }}
      maxReplicas: {{ int $each.maxReplicas }}
      numOfHosts: 1
      priority: 0
      scaleStrategy:
        workersToDelete: {{ dig "scaleStrategy" "workersToDelete" list $now | toJson }}
      labels: {{ toJson $each.labels }}
      rayStartParams:
        num-cpus: {{ int $each.cpus | quote }}
        num-gpus: {{ int $each.gpus | quote }}
        node-ip-address: $POD_IP
        object-store-memory: "268435456"
      template:
        metadata:
          labels:
            {{- include "surefoot.selector" $ | nindent 12 }}
            app.kubernetes.io/component: ray-worker
          {{- with $each.annotations }}
          annotations: {{ toJson . }}
          {{- end }}
        spec:
          serviceAccountName: {{ $name }}-worker
          automountServiceAccountToken: false
          restartPolicy: Never
          terminationGracePeriodSeconds: {{ $grace }}
          {{- include "surefoot.pod" (list $ $each) | nindent 10 }}
          containers:
            - name: ray
              image: {{ $each.image | default (include "surefoot.image" $) }}
              imagePullPolicy: {{ $.Values.image.pullPolicy }}
              {{- include "surefoot.env" (list $ $env $.Values.env) | nindent 14 }}
              resources:
                # No CPU limit: throttling one worker would stall every other in its job.
                requests:
                  cpu: {{ int $each.cpus | quote }}
                  memory: {{ $each.memory }}
                limits:
                  memory: {{ $each.memory }}
                  {{- if $each.gpus }}
                  {{ $each.gpuResource }}: {{ int $each.gpus | quote }}
                  {{- end }}
              securityContext: {{ toJson $.Values.securityContext }}
              volumeMounts:
                - {name: cache, mountPath: /home/surefoot/.cache}
                {{- include "surefoot.storageMount" $ | nindent 16 }}
                {{- with $.Values.extraVolumeMounts }}{{ toYaml . | nindent 16 }}{{ end }}
          volumes:
            - {name: cache, emptyDir: {}}
            {{- include "surefoot.storageVolume" $ | nindent 12 }}
            {{- with $.Values.extraVolumes }}{{ toYaml . | nindent 12 }}{{ end }}
    {{- end }}
