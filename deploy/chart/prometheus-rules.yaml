groups:
  - name: imgverify
    rules:
      # Only a fault of the node is critical: a typo in a pod must not get a machine replaced.
      # The second part is for nodes whose imgverify is too old to give origins.
      - alert: ImageVerifyError
        expr: |
          imgverify_errors{origin="node"} > 0
          or
          sum without (code, severity) (imgverify_findings{severity="error", code=~"(image|blob|snapshot|file|sandbox-image)-missing|(blob|metadata)-corrupt|file-(added|modified|metadata)|read-error|snapshot-shrunk|rootfs-locked|idmap-too-small|selinux-label|cgroup-controllers|backing-filesystem|disk-low|container-clock-skew"}) > 0
          unless ignoring (origin) imgverify_errors
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has damaged images, or cannot start them"
          description: "Run kubectl imgverify, or imgverify node there. imgverify_findings has the codes."
      - alert: ImageVerifyWorkloadError
        expr: imgverify_errors{origin!="node"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "An image or a pod on {{ $labels.instance }} has an error of origin {{ $labels.origin }}"
          description: "Nothing shows that the node is at fault. Run kubectl imgverify POD, or imgverify node there."
      - alert: ImageVerifyWarning
        expr: imgverify_findings{severity="warning"} > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $labels.code }}"
          description: "Run imgverify explain {{ $labels.code }}. Accept it with --allow {{ $labels.code }}."
      - alert: ImageVerifyRepaired
        expr: increase(imgverify_repairs_total[1h]) > 0
        labels: {severity: info}
        annotations:
          summary: "A repair on {{ $labels.instance }} has the result {{ $labels.result }}"
          description: "imgverify's log there has the steps and the quarantine."
      # It goes by the time, since no sample shows the counter's old value after a long outage.
      - alert: ImageVerifyRepairedAtBoot
        expr: time() - imgverify_last_boot_repair_timestamp_seconds < 6 * 3600
        labels: {severity: info}
        annotations:
          summary: "A repair at boot on {{ $labels.instance }} has the result {{ $labels.result }}"
          description: "The node may have lost power. journalctl -b -u imgverify-boot there has the steps."
      - alert: ImageVerifyRepairStopped
        expr: imgverify_repair_stopped > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has damage that its repair leaves: {{ $labels.reason }}"
          description: "Damage that comes again points to a failing disk. imgverify's log there says what to do."
      - alert: ImageVerifyCannotRun
        expr: imgverify_run_success == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "imgverify cannot scan {{ $labels.instance }}"
          description: "The error field of its last JSON report says why."
      # A textfile never expires, so its age needs a rule of its own.
      - alert: ImageVerifyStale
        expr: |
          time() - (imgverify_last_run_timestamp_seconds > 0) > 2 * 86400
          or
          time() - imgverify_last_look_timestamp_seconds > 2 * 86400 and imgverify_last_run_timestamp_seconds == 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} was last scanned over two days ago"
      # A target that gave the metrics and no longer does, or one of imgverify's own that is down.
      # A node that has left the cluster is no target any more.
      - alert: ImageVerifySilent
        expr: |
          (up and on (job, instance) count_over_time(imgverify_run_success[7d]) or up{job=~".*imgverify.*"})
          unless on (job, instance) imgverify_run_success
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "imgverify on {{ $labels.instance }} gives no metrics"
          description: "No other alert can fire for this node. Check its imgverify pod or service, or its textfile."
      - alert: ImageVerifyAbsent
        expr: absent(imgverify_run_success)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Prometheus has no metrics of imgverify from any node"
          description: "Check the PodMonitor or the scrape config, and that watch has --listen."
