{{- $name := include "attnd.name" . }}
{{- /* Each folder under /etc/attnd, with its Secret and the keys that the server may see. */}}
{{- $secrets := dict }}
{{- if .Values.tls.enabled }}
  {{- $_ := set $secrets "tls" (list (.Values.tls.existingSecret | default (print $name "-server")) "tls.crt" "tls.key") }}
{{- end }}
{{- with .Values.tls.clientCASecret }}
  {{- $_ := set $secrets "client-ca" (list . "ca.crt") }}
{{- end }}
{{- if .Values.tokens.enabled }}
  {{- $_ := set $secrets "tokens" (list (.Values.tokens.existingSecret | default (print $name "-server")) "tokens") }}
{{- end }}
{{- $capabilities := list }}
{{- if .Values.hardwareCounters }}
  {{- $capabilities = list .Values.profilingCapability "SETUID" "SETGID" }}
{{- end }}
{{- if .Values.numaBinding }}{{ $capabilities = append $capabilities "SYS_NICE" }}{{ end }}
{{- $suffix := ternary "" (print "-" .Values.image.variant) (eq .Values.image.variant "cpu") }}
{{- $env := .Values.env | default list }}
{{- if .Values.mpsPipeDirectory }}
  {{- $env = append $env (dict "name" "CUDA_MPS_PIPE_DIRECTORY" "value" "/run/nvidia-mps") }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
{{ include "attnd.metadata" (dict "chart" .) }}
spec:
  serviceName: {{ include "attnd.service" . }}
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- else }}
  {{- /* An upgrade keeps the present count. Dropping the field would reset it to 1. */}}
  {{- with lookup "apps/v1" "StatefulSet" .Release.Namespace $name }}
  replicas: {{ .spec.replicas }}
  {{- end }}
  {{- end }}
  podManagementPolicy: Parallel
  updateStrategy:
    type: {{ .Values.updateStrategy }}
  selector:
    matchLabels:
      {{- include "attnd.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (dict) (include "attnd.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      # Service links would set ATTND_* variables, which the server reads as options.
      enableServiceLinks: false
      {{- if .Values.mpsPipeDirectory }}
      hostIPC: true
      {{- end }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 15 }}
      securityContext:
        runAsNonRoot: {{ not .Values.hardwareCounters }}
        {{- if .Values.hardwareCounters }}
        # Only root is given added capabilities. The entry point becomes 65532 before the server starts.
        {{- end }}
        runAsUser: {{ ternary 0 65532 .Values.hardwareCounters }}
        runAsGroup: 65532
        fsGroup: 65532
        {{- with .Values.supplementalGroups }}
        supplementalGroups: {{ toJson . }}
        {{- end }}
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: attnd
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default (print .Chart.AppVersion $suffix)) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- include "attnd.args" . | trim | nindent 12 }}
          {{- with $env }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
          # Each kernel is checked at start, and a GPU that the build does not know first compiles them.
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 450
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # A restart loses every cache, so a busy server gets a minute to answer.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: {{ has "SYS_ADMIN" $capabilities }}
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              {{- with $capabilities }}
              add: {{ toJson . }}
              {{- end }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.mpsPipeDirectory }}
            - {name: mps, mountPath: /run/nvidia-mps}
            {{- end }}
            {{- range $folder, $_ := $secrets }}
            - {name: {{ $folder }}, mountPath: /etc/attnd/{{ $folder }}, readOnly: true}
            {{- end }}
            {{- with .Values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {}
        {{- with .Values.mpsPipeDirectory }}
        - name: mps
          hostPath: {path: {{ quote . }}, type: Directory}
        {{- end }}
        {{- range $folder, $secret := $secrets }}
        - name: {{ $folder }}
          secret:
            secretName: {{ first $secret | quote }}
            defaultMode: 288  # 0440
            items:
              {{- range rest $secret }}
              - {key: {{ . }}, path: {{ . }}}
              {{- end }}
        {{- end }}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ . | quote }}
        {{- end }}
      {{- end }}
      {{- range $field, $value := pick .Values "affinity" "nodeSelector" "priorityClassName" "runtimeClassName" "tolerations" }}
      {{- with $value }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if not .Values.affinity }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "attnd.selector" . | nindent 20 }}
      {{- end }}
