# Pods of the image example.test/starts:v1: busybox, /app/run, /etc/app.toml, and /var/run as a link to /run.
# The label `finding` is what imgverify must say of each. Only those with none or a warning become Ready.
apiVersion: v1
kind: ConfigMap
metadata: {name: files}
data:
  start: "#!/bin/sh\nexec sleep 999\n"
  needs-bash: "#!/bin/bash\nexec sleep 999\n"
  lacks-tool: "#!/bin/sh\nset -e\nmigrate\nexec sleep 999\n"
  app.toml: ""
---
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data: {GOOD: sleep, BAD: absent}
---
apiVersion: v1
kind: Secret
metadata: {name: secret}
stringData: {key: do-not-print}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: tokenless}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Pod
metadata: {name: probe, labels: {finding: none}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  containers:
    - name: main
      image: example.test/starts:v1
      readinessProbe: {exec: {command: [sh, -c, "test -e /etc/app.toml"]}, periodSeconds: 2}
---
apiVersion: v1
kind: Pod
metadata: {name: probe-absent, labels: {finding: entrypoint-not-found}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  containers:
    - name: main
      image: example.test/starts:v1
      readinessProbe: {exec: {command: [sh, -c, "curl localhost || exit 1"]}, periodSeconds: 2}
---
apiVersion: v1
kind: Pod
metadata: {name: probe-made-later, labels: {finding: none}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  containers:
    - name: main
      image: example.test/starts:v1
      command: [sh, -c, "cp /bin/true /bin/ready; exec sleep 999"]
      startupProbe: {exec: {command: [ready]}, periodSeconds: 2, failureThreshold: 30}
---
apiVersion: v1
kind: Pod
metadata: {name: hook, labels: {finding: none}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  containers:
    - name: main
      image: example.test/starts:v1
      lifecycle: {postStart: {exec: {command: ["true"]}}}
---
apiVersion: v1
kind: Pod
metadata: {name: hook-absent, labels: {finding: entrypoint-not-found}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  containers:
    - name: main
      image: example.test/starts:v1
      lifecycle: {postStart: {exec: {command: [bash, -c, "true"]}}}
---
apiVersion: v1
kind: Pod
metadata: {name: stop-hook-absent, labels: {finding: warning.entrypoint-not-found}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  containers:
    - name: main
      image: example.test/starts:v1
      lifecycle: {preStop: {exec: {command: [drain]}}}
---
apiVersion: v1
kind: Pod
metadata: {name: key, labels: {finding: none}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  volumes: [{name: v, configMap: {name: files, defaultMode: 0555}}]
  containers:
    - name: main
      image: example.test/starts:v1
      command: [/v/start]
      volumeMounts: [{name: v, mountPath: /v}]
---
apiVersion: v1
kind: Pod
metadata: {name: key-mode, labels: {finding: entrypoint-denied}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  volumes: [{name: v, configMap: {name: files}}]
  containers:
    - name: main
      image: example.test/starts:v1
      command: [/v/start]
      volumeMounts: [{name: v, mountPath: /v}]
---
apiVersion: v1
kind: Pod
metadata: {name: key-read, labels: {finding: none}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  volumes: [{name: v, configMap: {name: files}}]
  containers:
    - name: main
      image: example.test/starts:v1
      command: [sh, /v/start]
      volumeMounts: [{name: v, mountPath: /v}]
---
apiVersion: v1
kind: Pod
metadata: {name: key-absent, labels: {finding: entrypoint-not-found}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  volumes: [{name: v, configMap: {name: files}}]
  containers:
    - name: main
      image: example.test/starts:v1
      command: [sh, /v/stop]
      volumeMounts: [{name: v, mountPath: /v}]
---
apiVersion: v1
kind: Pod
metadata: {name: key-interpreter, labels: {finding: interpreter-missing}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  volumes: [{name: v, configMap: {name: files, defaultMode: 0555}}]
  containers:
    - name: main
      image: example.test/starts:v1
      command: [/v/needs-bash]
      volumeMounts: [{name: v, mountPath: /v}]
---
apiVersion: v1
kind: Pod
metadata: {name: key-script, labels: {finding: entrypoint-not-found}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  volumes: [{name: v, configMap: {name: files}}]
  containers:
    - name: main
      image: example.test/starts:v1
      command: [sh, /v/lacks-tool]
      volumeMounts: [{name: v, mountPath: /v}]
---
apiVersion: v1
kind: Pod
metadata: {name: key-renamed, labels: {finding: none}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  volumes: [{name: v, configMap: {name: files, items: [{key: start, path: bin/go, mode: 0555}]}}]
  containers:
    - name: main
      image: example.test/starts:v1
      command: [/v/bin/go]
      volumeMounts: [{name: v, mountPath: /v}]
---
apiVersion: v1
kind: Pod
metadata: {name: variable, labels: {finding: none}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  containers:
    - name: main
      image: example.test/starts:v1
      command: [sh, -c, "exec $GOOD 999"]
      envFrom: [{configMapRef: {name: settings}}]
---
apiVersion: v1
kind: Pod
metadata: {name: variable-absent, labels: {finding: entrypoint-not-found}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  containers:
    - name: main
      image: example.test/starts:v1
      command: [sh, -c, "exec $BAD 999"]
      envFrom: [{configMapRef: {name: settings}}]
---
apiVersion: v1
kind: Pod
metadata: {name: hidden, labels: {finding: entrypoint-not-found}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  volumes: [{name: v, configMap: {name: files}}]
  containers:
    - name: main
      image: example.test/starts:v1
      volumeMounts: [{name: v, mountPath: /app}]
---
apiVersion: v1
kind: Pod
metadata: {name: folder-on-file, labels: {finding: mount-invalid}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  volumes: [{name: v, configMap: {name: files}}]
  containers:
    - name: main
      image: example.test/starts:v1
      volumeMounts: [{name: v, mountPath: /etc/app.toml}]
---
apiVersion: v1
kind: Pod
metadata: {name: file-on-file, labels: {finding: none}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  volumes: [{name: v, configMap: {name: files}}]
  containers:
    - name: main
      image: example.test/starts:v1
      volumeMounts: [{name: v, mountPath: /etc/app.toml, subPath: app.toml}]
---
apiVersion: v1
kind: Pod
metadata: {name: no-such-key, labels: {finding: mount-invalid}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  volumes: [{name: v, configMap: {name: files}}]
  containers:
    - name: main
      image: example.test/starts:v1
      volumeMounts: [{name: v, mountPath: /etc/app.toml, subPath: app.yaml}]
---
apiVersion: v1
kind: Pod
metadata: {name: file-on-folder, labels: {finding: mount-invalid}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  volumes: [{name: v, configMap: {name: files}}]
  containers:
    - name: main
      image: example.test/starts:v1
      volumeMounts: [{name: v, mountPath: /usr/bin, subPath: app.toml}]
---
apiVersion: v1
kind: Pod
metadata: {name: on-etc, labels: {finding: mount-invalid}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  volumes: [{name: v, configMap: {name: files}}]
  containers:
    - name: main
      image: example.test/starts:v1
      volumeMounts: [{name: v, mountPath: /etc}]
---
apiVersion: v1
kind: Pod
metadata: {name: folder-in-config-map, labels: {finding: none}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  volumes: [{name: v, configMap: {name: files}}, {name: s, secret: {secretName: secret}}]
  containers:
    - name: main
      image: example.test/starts:v1
      volumeMounts: [{name: v, mountPath: /v}, {name: s, mountPath: /v/s}]
---
apiVersion: v1
kind: Pod
metadata: {name: file-in-config-map, labels: {finding: mount-invalid}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  volumes: [{name: v, configMap: {name: files}}, {name: s, secret: {secretName: secret}}]
  containers:
    - name: main
      image: example.test/starts:v1
      volumeMounts: [{name: v, mountPath: /v}, {name: s, mountPath: /v/key, subPath: key}]
---
apiVersion: v1
kind: Pod
metadata: {name: below-writable, labels: {finding: none}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  volumes: [{name: v, emptyDir: {}}, {name: s, secret: {secretName: secret}}]
  containers:
    - name: main
      image: example.test/starts:v1
      volumeMounts: [{name: v, mountPath: /v}, {name: s, mountPath: /v/s}]
---
apiVersion: v1
kind: Pod
metadata: {name: below-read-only, labels: {finding: mount-invalid}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  volumes: [{name: v, emptyDir: {}}, {name: s, secret: {secretName: secret}}]
  containers:
    - name: main
      image: example.test/starts:v1
      volumeMounts: [{name: v, mountPath: /v, readOnly: true}, {name: s, mountPath: /v/s}]
---
apiVersion: v1
kind: Pod
metadata: {name: token, labels: {finding: mount-invalid}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  volumes: [{name: v, secret: {secretName: secret}}]
  containers:
    - name: main
      image: example.test/starts:v1
      volumeMounts: [{name: v, mountPath: /run/secrets}]
---
apiVersion: v1
kind: Pod
metadata: {name: token-as-written, labels: {finding: none}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  volumes: [{name: v, secret: {secretName: secret}}]
  containers:
    - name: main
      image: example.test/starts:v1
      volumeMounts: [{name: v, mountPath: /var/run/secrets}]
---
apiVersion: v1
kind: Pod
metadata: {name: token-off, labels: {finding: none}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  volumes: [{name: v, secret: {secretName: secret}}]
  serviceAccountName: tokenless
  containers:
    - name: main
      image: example.test/starts:v1
      volumeMounts: [{name: v, mountPath: /run/secrets}]
---
apiVersion: v1
kind: Pod
metadata: {name: optional-item, labels: {finding: none}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  volumes: [{name: v, configMap: {name: settings, optional: true, items: [{key: OTHER, path: other}]}}]
  containers:
    - name: main
      image: example.test/starts:v1
      command: [sh, -c, "if [ -f /v/other ]; then exec absent; fi; exec sleep 999"]
      volumeMounts: [{name: v, mountPath: /v}]
---
apiVersion: v1
kind: Pod
metadata: {name: probe-in-run, labels: {finding: none}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  containers:
    - name: main
      image: example.test/starts:v1
      command: [busybox, awk, 'BEGIN { print "exit 0" >"/run/ready"; close("/run/ready"); system("sleep 999") }']
      readinessProbe: {exec: {command: [sh, /run/ready]}, periodSeconds: 1}
