# Each alert fires for the service "bad", and not for its near miss "ok".
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a joiner that was there has gone
    interval: 1m
    input_series:
      - series: bidloop_ready{prefix="bad", role="joiner"}
        values: 1 1 stale
      - series: bidloop_ready{prefix="ok", role="joiner", instance="a"}
        values: 1 1 stale
      - series: bidloop_ready{prefix="ok", role="joiner", instance="b"}
        values: 1x30
    promql_expr_test:
      - expr: sum by (alertname, prefix, role) (ALERTS{alertname="BidloopRoleDown", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{ labels: '{alertname="BidloopRoleDown", role="joiner", prefix="bad"}', value: 1 }]

  - name: no worker is scraped
    interval: 1m
    input_series:
      - series: up{job="bidloop"}
        values: 0x10
    promql_expr_test:
      - expr: sum by (alertname, prefix) (ALERTS{alertname="BidloopMissing", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{ labels: '{alertname="BidloopMissing"}', value: 1 }]

  - name: lag grows, and is not merely being worked off
    interval: 1m
    input_series:
      - series: bidloop_lag_records{prefix="bad", role="joiner"}
        values: 200000+1000x30
      - series: bidloop_lag_records{prefix="ok", role="joiner"}
        values: 900000-1000x30
    promql_expr_test:
      - expr: sum by (alertname, prefix, role) (ALERTS{alertname="BidloopLagging", alertstate="firing"})
        eval_time: 25m
        exp_samples: [{ labels: '{alertname="BidloopLagging", role="joiner", prefix="bad"}', value: 1 }]

  - name: the clock stands still
    interval: 1m
    input_series:
      - series: bidloop_clock_seconds{prefix="bad", role="learner"}
        values: 0x45
      - series: bidloop_clock_seconds{prefix="ok", role="learner"}
        values: -70+60x45
    promql_expr_test:
      - expr: sum by (alertname, prefix) (ALERTS{alertname="BidloopClockBehind", alertstate="firing"})
        eval_time: 40m
        exp_samples: [{ labels: '{alertname="BidloopClockBehind", prefix="bad"}', value: 1 }]

  - name: conversions stop, or clicks do
    interval: 1m
    input_series:
      - series: bidloop_outages{prefix="bad", kind="conversion"}
        values: 0 1
      - series: bidloop_outages{prefix="ok", kind="conversion"}
        values: 1 0
      - series: bidloop_outages{prefix="bots", kind="click"}
        values: 0 1
    promql_expr_test:
      - expr: sum by (alertname, prefix) (ALERTS{alertname="BidloopPostbackOutage", alertstate="firing"})
        eval_time: 1m
        exp_samples: [{ labels: '{alertname="BidloopPostbackOutage", prefix="bad"}', value: 1 }]
      - expr: sum by (alertname, prefix) (ALERTS{alertname="BidloopClickOutage", alertstate="firing"})
        eval_time: 1m
        exp_samples: [{ labels: '{alertname="BidloopClickOutage", prefix="bots"}', value: 1 }]

  - name: a feed's problem lasts, and is not merely a burst
    interval: 1m
    input_series:
      - series: bidloop_feed_problem{prefix="bad", kind="conversion", cause="rejected"}
        values: 1x35
      - series: bidloop_feed_problem{prefix="bad", kind="conversion", cause="goal"}
        values: 1x35
      - series: bidloop_feed_problem{prefix="bad", kind="conversion", cause="unmatched"}
        values: 1x35
      - series: bidloop_feed_problem{prefix="bad", kind="conversion", cause="outside_window"}
        values: 1x35
      - series: bidloop_feed_problem{prefix="bad", kind="conversion", cause="duplicate"}
        values: 1x35
      - series: bidloop_feed_problem{prefix="bad", kind="conversion", cause="late"}
        values: 1x35
      - series: bidloop_feed_problem{prefix="bad", kind="conversion", cause="ahead"}
        values: 1x35
      - series: bidloop_feed_problem{prefix="ok", kind="conversion", cause="rejected"}
        values: _x25 1x10
    promql_expr_test:
      - expr: sum by (alertname, prefix, kind) (ALERTS{kind="conversion", alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - { labels: '{alertname="BidloopEventsRejected", kind="conversion", prefix="bad"}', value: 1 }
          - { labels: '{alertname="BidloopGoalUnmet", kind="conversion", prefix="bad"}', value: 1 }
          - { labels: '{alertname="BidloopEventsUnmatched", kind="conversion", prefix="bad"}', value: 1 }
          - { labels: '{alertname="BidloopEventsOutsideWindow", kind="conversion", prefix="bad"}', value: 1 }
          - { labels: '{alertname="BidloopEventsRepeated", kind="conversion", prefix="bad"}', value: 1 }
          - { labels: '{alertname="BidloopEventsLate", kind="conversion", prefix="bad"}', value: 1 }
          - { labels: '{alertname="BidloopEventsAhead", kind="conversion", prefix="bad"}', value: 1 }

  - name: too little is predicted
    interval: 1m
    input_series:
      - series: bidloop_calibration_ratio{prefix="bad", head="p_click"}
        values: 0.7x70
      - series: bidloop_calibration_ratio{prefix="ok", head="p_click"}
        values: 1.2x70
    promql_expr_test:
      - expr: sum by (alertname, prefix, head) (ALERTS{alertname="BidloopMiscalibrated", alertstate="firing"})
        eval_time: 70m
        exp_samples: [{ labels: '{alertname="BidloopMiscalibrated", head="p_click", prefix="bad"}', value: 1 }]

  - name: a version grows old without a pin
    interval: 1m
    input_series:
      - series: bidloop_model_trained_until_seconds{prefix="bad"}
        values: 0x60
      - series: bidloop_publish_every_seconds{prefix="bad"}
        values: 600x60
      - series: bidloop_model_pinned{prefix="bad"}
        values: 0x60
      - series: bidloop_model_trained_until_seconds{prefix="ok"}
        values: 0x60
      - series: bidloop_publish_every_seconds{prefix="ok"}
        values: 600x60
      - series: bidloop_model_pinned{prefix="ok"}
        values: 1x60
    promql_expr_test:
      - expr: sum by (alertname, prefix) (ALERTS{alertname="BidloopVersionOld", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{ labels: '{alertname="BidloopVersionOld", prefix="bad"}', value: 1 }]

  - name: the gate holds again and again
    interval: 1m
    input_series:
      - series: bidloop_model_held_in_a_row{prefix="bad"}
        values: 2 3
      - series: bidloop_model_held_in_a_row{prefix="ok"}
        values: 1 2
    promql_expr_test:
      - expr: sum by (alertname, prefix) (ALERTS{alertname="BidloopGateHolding", alertstate="firing"})
        eval_time: 1m
        exp_samples: [{ labels: '{alertname="BidloopGateHolding", prefix="bad"}', value: 1 }]

  - name: a pin stays
    interval: 1m
    input_series:
      - series: bidloop_model_pinned{prefix="bad"}
        values: 1x1500
      - series: bidloop_model_pinned{prefix="ok"}
        values: 0x1000 1x500
    promql_expr_test:
      - expr: sum by (alertname, prefix) (ALERTS{alertname="BidloopPinForgotten", alertstate="firing"})
        eval_time: 25h
        exp_samples: [{ labels: '{alertname="BidloopPinForgotten", prefix="bad"}', value: 1 }]

  - name: checkpoints keep failing
    interval: 1m
    input_series:
      - series: bidloop_checkpoint_failing{prefix="bad", role="learner"}
        values: 1x35
      - series: bidloop_checkpoint_failing{prefix="ok", role="learner"}
        values: 1x10 0x25
    promql_expr_test:
      - expr: sum by (alertname, prefix, role) (ALERTS{alertname="BidloopCheckpointsFailing", alertstate="firing"})
        eval_time: 35m
        exp_samples: [{ labels: '{alertname="BidloopCheckpointsFailing", role="learner", prefix="bad"}', value: 1 }]
