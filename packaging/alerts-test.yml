# For `promtool test rules`.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      # One that is well, and one with no guests.
      - {series: 'up{job="exoscope", instance="well"}', values: 1x30}
      - {series: 'exoscope_guests{job="exoscope", instance="well", state="watched"}', values: 1x30}
      - {series: 'exoscope_guest_covered{job="exoscope", instance="well", vm="a"}', values: 1x30}
      - {series: 'exoscope_sweeps_total{job="exoscope", instance="well", vm="a"}', values: 0+40x30}
      - {series: 'exoscope_open_findings{job="exoscope", instance="well", vm="a", severity="high"}', values: 0x9 1x20}
      - {series: 'exoscope_guests{job="exoscope", instance="empty", state="watched"}', values: 0x30}
      # Three ways to go blind.
      - {series: 'up{job="exoscope", instance="dead"}', values: 1x9 0x20}
      - {series: 'exoscope_guests{job="exoscope", instance="frozen", state="watched"}', values: 1x30}
      - {series: 'exoscope_guest_covered{job="exoscope", instance="frozen", vm="a"}', values: 1x30}
      - {series: 'exoscope_sweeps_total{job="exoscope", instance="frozen", vm="a"}', values: 0+40x9 360x20}
      - {series: 'exoscope_guests{job="exoscope", instance="refused", state="uncovered"}', values: 0x9 1x20}
      - {series: 'exoscope_guest_covered{job="exoscope", instance="refused", vm="a"}', values: 1x9 0x20}
      - {series: 'exoscope_sweeps_total{job="exoscope", instance="refused", vm="a"}', values: 0+1x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="ExoscopeBlind", instance="dead"}', value: 1}
          - {labels: '{alertname="ExoscopeBlind", instance="frozen"}', value: 1}
          - {labels: '{alertname="ExoscopeBlind", instance="refused"}', value: 1}
          - {labels: '{alertname="ExoscopeGuestNotCovered", instance="refused"}', value: 1}
          - {labels: '{alertname="ExoscopeFinding", instance="well"}', value: 1}
