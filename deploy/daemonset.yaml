# Scans every node at start and every six hours, and checks each new layer and each failed start.
# Import imgverify's own image on each node first. Rights and their reasons: docs/fleet.md.
# After the Namespace, this is the output of: helm template imgverify deploy/chart -n imgverify
apiVersion: v1
kind: Namespace
metadata:
  name: imgverify
  labels:
    # The baseline profile allows no hostPath volume.
    pod-security.kubernetes.io/enforce: privileged
---
# Source: imgverify/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: imgverify
  namespace: imgverify
spec:
  selector:
    matchLabels: {app: imgverify}
  template:
    metadata:
      # The kubectl plugin finds the pods by this label.
      labels: {app: imgverify}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9847"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: imgverify
          image: "localhost/imgverify:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - watch
            - --host-root=/host
            - --every=6h
            - --listen=:9847
            - --recap
            - --cache=/cache
            - --read-only-host
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - {name: metrics, containerPort: 9847}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 60
            timeoutSeconds: 10
          resources:
            limits:
              cpu: "1"
              memory: 1Gi
            requests:
              cpu: 10m
              memory: 64Mi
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
          volumeMounts:
            - name: host
              mountPath: /host
              readOnly: true
              # Without this the pod would hold other pods' volumes after they are unmounted.
              # Where the node's / is no shared mount, only None starts.
              mountPropagation: HostToContainer
            - name: cache
              mountPath: /cache
      volumes:
        - name: host
          hostPath: {path: /, type: Directory}
        - name: cache
          hostPath: {path: "/var/cache/imgverify", type: DirectoryOrCreate}
