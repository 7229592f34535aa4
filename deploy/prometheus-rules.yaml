groups:
  - name: imgverify
    rules:
      - alert: ImageVerifyError
        expr: imgverify_findings{severity="error"} > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has {{ $labels.code }}"
          description: "Run imgverify node there, and imgverify explain {{ $labels.code }}."
      - alert: ImageVerifyWarning
        expr: imgverify_findings{severity="warning"} > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $labels.code }}"
          description: "Run imgverify explain {{ $labels.code }}. Accept it with --allow {{ $labels.code }}."
      - alert: ImageVerifyCannotRun
        expr: imgverify_run_success == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "imgverify cannot scan {{ $labels.instance }}"
          description: "The error field of its last JSON report says why."
      # A textfile never expires, so its age needs a rule of its own.
      - alert: ImageVerifyStale
        expr: time() - (imgverify_last_run_timestamp_seconds > 0) > 2 * 86400
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} was last scanned over two days ago"
