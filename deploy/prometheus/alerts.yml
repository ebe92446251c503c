groups:
  - name: draftwire
    rules:
      - alert: DraftwireDrafterLost
        expr: draftwire_drafters_connected == 0 and draftwire_max_draft_tokens > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has no drafter. Its answers are right, but slower."

      # The verifier no longer waits for such a drafter, so nothing else about it looks wrong.
      - alert: DraftwireDrafterLate
        expr: draftwire_drafters_late >= draftwire_drafters_connected > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Every drafter of {{ $labels.instance }} is too late to help. Its answers are right, but slower."

      # A verifier stops asking a bad drafter, so the floor on traffic is low enough for its probes.
      - alert: DraftwireAcceptanceCollapsed
        expr: |
          rate(draftwire_spec_decode_num_accepted_tokens_total[15m]) / rate(draftwire_spec_decode_num_drafts_total[15m]) < 0.3
          and increase(draftwire_spec_decode_num_drafts_total[15m]) > 50
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The accepted length on {{ $labels.instance }} is under 1.3. The drafter does not suit this traffic."

      - alert: DraftwireHandoffSlow
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(draftwire_queue_handoff_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The p99 queue handoff on {{ $labels.instance }} is over 100 ms. See which stage has grown."

      - alert: DraftwireEngineStalled
        expr: draftwire_engine_step_age_seconds > 30
        labels:
          severity: critical
        annotations:
          summary: "The engine on {{ $labels.instance }} has been in one step for over 30 s."

      - alert: DraftwireRequestsFailing
        expr: sum by (instance) (increase(draftwire_caller_requests_total{outcome="error"}[10m])) > 0
        labels:
          severity: critical
        annotations:
          summary: "Requests on {{ $labels.instance }} end in internal errors. Its log has their ids."

      - alert: DraftwireRequestsRefused
        expr: |
          sum by (instance, caller) (rate(draftwire_caller_requests_total{outcome=~"refused|invalid"}[5m]))
            / sum by (instance, caller) (rate(draftwire_caller_requests_total[5m])) > 0.2
          and sum by (instance, caller) (increase(draftwire_caller_requests_total[5m])) > 10
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} refuses over a fifth of the requests of {{ or $labels.caller \"callers with no name\" }}. Its log has the codes."

      - alert: DraftwireQueueLong
        expr: draftwire_rows_waiting > 16
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Over 16 rows have been waiting on {{ $labels.instance }} for ten minutes. It needs more memory or another replica."

      # A verifier is known by Compose's job, by its pod's labels, or by a series that only verifiers have.
      - alert: DraftwireVerifierDown
        expr: |
          up{job="verifier"} == 0
          or up{app_kubernetes_io_name="draftwire", app_kubernetes_io_component="verifier"} == 0
          or (up == 0 and on (job, instance) last_over_time(draftwire_max_draft_tokens[1d]))
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
