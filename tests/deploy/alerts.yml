# promtool test rules tests/deploy/alerts.yml
# In each case the instance "bad" must fire and the others must not.
rule_files: [../../deploy/prometheus/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'draftwire_drafters_connected{instance="bad"}', values: 1 0x9 }
      - { series: 'draftwire_max_draft_tokens{instance="bad"}', values: 6x10 }
      - { series: 'draftwire_drafters_connected{instance="restarted"}', values: 1 1 1 1 0 0 1x4 }
      - { series: 'draftwire_max_draft_tokens{instance="restarted"}', values: 6x10 }
      - { series: 'draftwire_drafters_connected{instance="plain"}', values: 0x10 }
      - { series: 'draftwire_max_draft_tokens{instance="plain"}', values: 0x10 }
    alert_rule_test:
      - alertname: DraftwireDrafterLost
        eval_time: 5m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations: { summary: "bad has no drafter. Its answers are right, but slower." }

  - interval: 1m
    input_series:
      - { series: 'draftwire_spec_decode_num_drafts_total{instance="bad"}', values: 0+100x30 }
      - { series: 'draftwire_spec_decode_num_accepted_tokens_total{instance="bad"}', values: 0+10x30 }
      - { series: 'draftwire_spec_decode_num_drafts_total{instance="good"}', values: 0+100x30 }
      - { series: 'draftwire_spec_decode_num_accepted_tokens_total{instance="good"}', values: 0+150x30 }
      - { series: 'draftwire_spec_decode_num_drafts_total{instance="quiet"}', values: 0+1x30 }
      - { series: 'draftwire_spec_decode_num_accepted_tokens_total{instance="quiet"}', values: 0x30 }
    alert_rule_test:
      - alertname: DraftwireAcceptanceCollapsed
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations: { summary: "The accepted length on bad is under 1.3. The drafter does not suit this traffic." }

  - interval: 1m
    input_series:
      - { series: 'draftwire_queue_handoff_seconds_bucket{instance="bad",le="0.01"}', values: 0+90x30 }
      - { series: 'draftwire_queue_handoff_seconds_bucket{instance="bad",le="0.25"}', values: 0+100x30 }
      - { series: 'draftwire_queue_handoff_seconds_bucket{instance="bad",le="+Inf"}', values: 0+100x30 }
      - { series: 'draftwire_queue_handoff_seconds_bucket{instance="good",le="0.01"}', values: 0+100x30 }
      - { series: 'draftwire_queue_handoff_seconds_bucket{instance="good",le="+Inf"}', values: 0+100x30 }
    alert_rule_test:
      - alertname: DraftwireHandoffSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations: { summary: "The p99 queue handoff on bad is over 100 ms. See which stage has grown." }

  - interval: 1m
    input_series:
      - { series: 'draftwire_engine_step_age_seconds{instance="bad"}', values: 0 0 60 }
      - { series: 'draftwire_engine_step_age_seconds{instance="good"}', values: 0 1 2 }
      - { series: 'up{instance="bad",job="verifier"}', values: 0 0 0 }
      - { series: 'up{instance="drafter",job="drafter"}', values: 0 0 0 }
    alert_rule_test:
      - alertname: DraftwireEngineStalled
        eval_time: 2m
        exp_alerts:
          - exp_labels: { instance: bad, severity: critical }
            exp_annotations: { summary: "The engine on bad has been in one step for over 30 s." }
      - alertname: DraftwireVerifierDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: { instance: bad, job: verifier, severity: critical }
            exp_annotations: { summary: "bad cannot be scraped." }

  - interval: 1m
    input_series:
      - { series: 'draftwire_drafters_late{instance="bad"}', values: 0 1x9 }
      - { series: 'draftwire_drafters_connected{instance="bad"}', values: 1x10 }
      - { series: 'draftwire_drafters_late{instance="one of two"}', values: 1x10 }
      - { series: 'draftwire_drafters_connected{instance="one of two"}', values: 2x10 }
      - { series: 'draftwire_drafters_late{instance="plain"}', values: 0x10 }
      - { series: 'draftwire_drafters_connected{instance="plain"}', values: 0x10 }
    alert_rule_test:
      - alertname: DraftwireDrafterLate
        eval_time: 8m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations: { summary: "Every drafter of bad is too late to help. Its answers are right, but slower." }

  - interval: 1m
    input_series:
      - { series: 'up{instance="bad",job="kubernetes-pods"}', values: 1 0x30 }
      - { series: 'draftwire_max_draft_tokens{instance="bad",job="kubernetes-pods"}', values: 6 stale }
      - { series: 'up{instance="another program",job="kubernetes-pods"}', values: 1 0x30 }
    alert_rule_test:
      - alertname: DraftwireVerifierDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: bad, job: kubernetes-pods, severity: critical }
            exp_annotations: { summary: "bad cannot be scraped." }

  - interval: 1m
    input_series:
      - { series: 'draftwire_caller_requests_total{instance="bad",caller="ci",outcome="error"}', values: 0x15 1x15 }
      - { series: 'draftwire_caller_requests_total{instance="bad",caller="ci",outcome="refused"}', values: 0+5x30 }
      - { series: 'draftwire_caller_requests_total{instance="bad",caller="ci",outcome="ok"}', values: 0+5x30 }
      - { series: 'draftwire_caller_requests_total{instance="good",caller="ci",outcome="error"}', values: 1x30 }
      - { series: 'draftwire_caller_requests_total{instance="good",caller="ci",outcome="refused"}', values: 0+1x30 }
      - { series: 'draftwire_caller_requests_total{instance="good",caller="ci",outcome="ok"}', values: 0+50x30 }
      - { series: 'draftwire_caller_requests_total{instance="quiet",caller="ci",outcome="invalid"}', values: 0+1x30 }
      - { series: 'draftwire_rows_waiting{instance="bad"}', values: 40x30 }
      - { series: 'draftwire_rows_waiting{instance="burst"}', values: 0x14 200x15 }
    alert_rule_test:
      - alertname: DraftwireRequestsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: bad, severity: critical }
            exp_annotations: { summary: "Requests on bad end in internal errors. Its log has their ids." }
      - alertname: DraftwireRequestsRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: bad, caller: ci, severity: warning }
            exp_annotations: { summary: "bad refuses over a fifth of the requests of ci. Its log has the codes." }
      - alertname: DraftwireQueueLong
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations: { summary: "Over 16 rows have been waiting on bad for ten minutes. It needs more memory or another replica." }
