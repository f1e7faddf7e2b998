# docs/operations.md says what to do about each. `promtool test rules alerts_test.yml` tests them.
groups:
  - name: bidloop
    rules:
      - alert: BidloopRoleDown
        expr: >
          max by (prefix, role) (max_over_time(bidloop_ready[1d])) >= 0
          unless max by (prefix, role) (bidloop_ready) == 1
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "No {{ $labels.role }} of {{ $labels.prefix }} is at work."

      - alert: BidloopMissing
        expr: absent(bidloop_ready)
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "Prometheus sees no bidloop worker at all."

      - alert: BidloopLagging
        expr: >
          sum by (prefix, role) (bidloop_lag_records) > 100000
          and sum by (prefix, role) (deriv(bidloop_lag_records[10m])) >= 0
        for: 10m
        labels: { severity: page }
        annotations:
          summary: "The {{ $labels.role }} of {{ $labels.prefix }} is behind and not catching up."

      - alert: BidloopClockBehind
        expr: time() - max by (prefix) (bidloop_clock_seconds{role="learner"}) > 1800
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "The clock of {{ $labels.prefix }} is over 30 minutes behind."

      - alert: BidloopPostbackOutage
        expr: max by (prefix) (bidloop_outages) > 0
        labels: { severity: page }
        annotations:
          summary: "Conversions have stopped on {{ $labels.prefix }}. `bidloop status` says whose."

      - alert: BidloopEventsRejected
        expr: >
          sum by (prefix, kind) (rate(bidloop_events_dropped_total{reason=~"invalid|future"}[15m]))
          / sum by (prefix, kind) (rate(bidloop_events_read_total[15m])) > 0.01
        for: 15m
        labels: { severity: page }
        annotations:
          summary: "Over 1% of the {{ $labels.kind }}s of {{ $labels.prefix }} are rejected."

      - alert: BidloopEventsUnmatched
        expr: >
          sum by (prefix, kind) (rate(bidloop_events_dropped_total{reason="unmatched"}[1h]))
          / sum by (prefix, kind) (rate(bidloop_events_read_total[1h])) > 0.2
        for: 30m
        labels: { severity: ticket }
        annotations:
          summary: "Over 20% of the {{ $labels.kind }}s of {{ $labels.prefix }} find no parent."

      - alert: BidloopEventsLate
        expr: >
          sum by (prefix, kind) (rate(bidloop_events_late_total[15m]))
          / sum by (prefix, kind) (rate(bidloop_events_read_total[15m])) > 0.01
        for: 30m
        labels: { severity: ticket }
        annotations:
          summary: "Over 1% of the {{ $labels.kind }}s of {{ $labels.prefix }} come late."

      - alert: BidloopMiscalibrated
        expr: abs(ln(max by (prefix, head) (bidloop_calibration_ratio))) > 0.223
        for: 1h
        labels: { severity: page }
        annotations:
          summary: "The {{ $labels.head }} model of {{ $labels.prefix }} is off by over a quarter."

      - alert: BidloopVersionOld
        expr: >
          time() - max by (prefix) (bidloop_model_trained_until_seconds)
          > 3 * max by (prefix) (bidloop_publish_every_seconds) + 600
          unless max by (prefix) (bidloop_model_pinned) == 1
        for: 10m
        labels: { severity: page }
        annotations:
          summary: "Bidders of {{ $labels.prefix }} hold a version that is three periods old."

      - alert: BidloopGateHolding
        expr: max by (prefix) (bidloop_model_held_in_a_row) >= 3
        labels: { severity: ticket }
        annotations:
          summary: "The gate of {{ $labels.prefix }} has held three candidates in a row."

      - alert: BidloopPinForgotten
        expr: max by (prefix) (bidloop_model_pinned) == 1
        for: 1d
        labels: { severity: ticket }
        annotations:
          summary: "A version of {{ $labels.prefix }} has been pinned for a day."

      - alert: BidloopCheckpointsFailing
        expr: max by (prefix, role) (bidloop_checkpoint_failing) == 1
        for: 30m
        labels: { severity: page }
        annotations:
          summary: "The {{ $labels.role }} of {{ $labels.prefix }} cannot save checkpoints."
