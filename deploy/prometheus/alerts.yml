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
        expr: max by (prefix) (bidloop_outages{kind="conversion"}) > 0
        labels: { severity: page }
        annotations:
          summary: "Conversions of {{ $labels.prefix }} are missing, late or surging."
          description: "`bidloop status` says whose, and which. Repair the postbacks."

      - alert: BidloopClickOutage
        expr: max by (prefix) (bidloop_outages{kind="click"}) > 0
        labels: { severity: page }
        annotations:
          summary: "Clicks of {{ $labels.prefix }} are missing, late or surging."
          description: "`bidloop status` says whose, and which. Repair the click server, or block the bots."

      - alert: BidloopEventsRejected
        expr: max by (prefix, kind) (bidloop_feed_problem{cause="rejected"}) == 1
        for: 15m
        labels: { severity: page }
        annotations:
          summary: "Recent {{ $labels.kind }}s of {{ $labels.prefix }} are rejected."
          description: "The rejected topic says why. Repair their producer."

      - alert: BidloopGoalUnmet
        expr: max by (prefix, kind) (bidloop_feed_problem{cause="goal"}) == 1
        for: 15m
        labels: { severity: page }
        annotations:
          summary: "No recent conversion of {{ $labels.prefix }} is the goal."
          description: "`bidloop status` lists the events that come. Repair their names, or goal under [join]."

      - alert: BidloopEventsUnmatched
        expr: max by (prefix, kind) (bidloop_feed_problem{cause="unmatched"}) == 1
        for: 30m
        labels: { severity: ticket }
        annotations:
          summary: "Recent {{ $labels.kind }}s of {{ $labels.prefix }} find no parent."
          description: "Check that all inputs spell the id alike, and that every parent is sent."

      - alert: BidloopEventsOutsideWindow
        expr: max by (prefix, kind) (bidloop_feed_problem{cause="outside_window"}) == 1
        for: 30m
        labels: { severity: ticket }
        annotations:
          summary: "Recent {{ $labels.kind }}s of {{ $labels.prefix }} happen after their window."
          description: "Check their time, or widen the window under [join]."

      - alert: BidloopEventsRepeated
        expr: max by (prefix, kind) (bidloop_feed_problem{cause="duplicate"}) == 1
        for: 30m
        labels: { severity: ticket }
        annotations:
          summary: "Most recent {{ $labels.kind }}s of {{ $labels.prefix }} are repeats."
          description: "Check that different events have different ids, and their producer."

      - alert: BidloopEventsLate
        expr: max by (prefix, kind) (bidloop_feed_problem{cause="late"}) == 1
        for: 30m
        labels: { severity: ticket }
        annotations:
          summary: "Recent {{ $labels.kind }}s of {{ $labels.prefix }} come late."
          description: "Raise reorder under [join], or let received default to the record's time."

      - alert: BidloopEventsAhead
        expr: max by (prefix, kind) (bidloop_feed_problem{cause="ahead"}) == 1
        for: 30m
        labels: { severity: ticket }
        annotations:
          summary: "Recent {{ $labels.kind }}s of {{ $labels.prefix }} are stamped in the future."
          description: "Set their producer's clock or time zone."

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
