{{- if and .Values.pullSecrets (not .Values.fetch) }}
{{- fail "pullSecrets is for fetch=true; for imgverify's own image, set imagePullSecrets" }}
{{- end }}
{{- $hostNetwork := .Values.fetch }}
{{- if kindIs "bool" .Values.hostNetwork }}
{{- $hostNetwork = .Values.hostNetwork }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: {app: imgverify}
  template:
    metadata:
      # The kubectl plugin finds the pods by this label.
      labels: {app: imgverify}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "{{ .Values.port }}"
    spec:
      {{- if .Values.events }}
      serviceAccountName: {{ .Release.Name }}
      {{- end }}
      automountServiceAccountToken: {{ .Values.events }}
      enableServiceLinks: false
      {{- if $hostNetwork }}
      hostNetwork: true
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      containers:
        - name: imgverify
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - watch
            - --host-root=/host
            - --every={{ .Values.interval }}
            - --listen=:{{ .Values.port }}
            - --recap
            {{- with .Values.socket }}
            {{- /* The link /var/run is absolute, so it would lead out of /host. */}}
            - {{ printf "--address=/host%s" (regexReplaceAll "^/var/run/" . "/run/") | quote }}
            {{- end }}
            {{- if .Values.cache }}
            - --cache=/cache
            {{- with .Values.lookInterval }}
            - --look-every={{ . }}
            {{- end }}
            {{- else }}
            - --no-cache
            {{- end }}
            {{- if not .Values.direct }}
            - --no-direct
            {{- end }}
            {{- if .Values.fetch }}
            - --fetch
            {{- end }}
            {{- range .Values.pullSecrets }}
            - --auth-file=/pull-secrets/{{ . }}/.dockerconfigjson
            {{- end }}
            {{- if .Values.repair }}
            - --repair
            {{- else }}
            - --read-only-host
            {{- end }}
            {{- if .Values.events }}
            - --events
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.port }}}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 60
            timeoutSeconds: 10
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            seLinuxOptions: {type: spc_t}
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
              add:
                - DAC_READ_SEARCH # other users' files in the snapshots
                - SYS_ADMIN # trusted.* xattrs, which mark opaque directories
                {{- if .Values.fetch }}
                - SYS_CHROOT # the kubelet's credential plugins, which run in the host's root
                {{- end }}
                {{- if .Values.repair }}
                # These put files back with their owners, modes, device numbers and capabilities.
                - CHOWN
                - DAC_OVERRIDE
                - FOWNER
                - FSETID
                - MKNOD
                - SETFCAP
                {{- end }}
          volumeMounts:
            - name: host
              mountPath: /host
              readOnly: {{ not .Values.repair }}
              # Without this the pod would hold other pods' volumes after they are unmounted.
              # Where the node's / is no shared mount, only None starts.
              mountPropagation: {{ .Values.mountPropagation | default "HostToContainer" }}
            {{- if .Values.cache }}
            - name: cache
              mountPath: /cache
            {{- end }}
            {{- range $index, $name := .Values.pullSecrets }}
            - name: pull-secret-{{ $index }}
              mountPath: /pull-secrets/{{ $name }}
              readOnly: true
            {{- end }}
      volumes:
        - name: host
          hostPath: {path: /, type: Directory}
        {{- with .Values.cache }}
        - name: cache
          hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
        {{- end }}
        {{- range $index, $name := .Values.pullSecrets }}
        - name: pull-secret-{{ $index }}
          secret: {secretName: {{ quote $name }}, defaultMode: 0400}
        {{- end }}
