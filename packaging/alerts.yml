# Alert rules for Prometheus. They expect a scrape job that is called exoscope.
groups:
  - name: exoscope
    rules:
      - alert: ExoscopeBlind
        # It does not answer, cannot list its guests, or has running guests and has stopped looking at them.
        expr: |
          up{job="exoscope"} == 0
          or exoscope_discovery_failing == 1
          or (
            sum by (job, instance) (exoscope_guests{state!="away"}) > 0
            unless sum by (job, instance) (rate(exoscope_sweeps_total[5m]) * exoscope_guest_covered) > 0
          )
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "exoscope on {{ $labels.instance }} sees none of its guests, or not all of them."
      - alert: ExoscopeNotScraped
        expr: absent(up{job="exoscope"})
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Prometheus knows no exoscope.
      - alert: ExoscopeFinding
        expr: max by (job, instance, vm) (exoscope_open_findings{severity=~"high|critical"}) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.vm }} on {{ $labels.instance }} has an open finding."
      - alert: ExoscopeGuestNotCovered
        expr: exoscope_guest_covered == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.vm }} on {{ $labels.instance }} is not being read."
      - alert: ExoscopeGuestKeepsFailing
        # Between its failures it is covered, so the last rule never holds for long.
        expr: increase(exoscope_guest_failures_total[30m]) > 3 and max_over_time(exoscope_guest_covered[5m]) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The watch of {{ $labels.vm }} on {{ $labels.instance }} fails again and again."
      - alert: ExoscopeBehind
        expr: exoscope_behind == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Checks on {{ $labels.instance }} are past their longest delays."
      - alert: ExoscopeSinkFailing
        expr: exoscope_sink_failing == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Records of {{ $labels.instance }} wait for the sink {{ $labels.sink }}."
      - alert: ExoscopeLosingRecords
        expr: increase(exoscope_sink_dropped_records_total[15m]) > 0 or exoscope_history_failing == 1
        labels:
          severity: critical
        annotations:
          summary: "exoscope on {{ $labels.instance }} drops records, or cannot store them."
      - alert: ExoscopeReloadRefused
        expr: exoscope_reload_failing == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "exoscope on {{ $labels.instance }} runs on its old configuration, and would not start again."
