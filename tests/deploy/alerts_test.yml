# For `promtool test rules`. Each case lists every alert that fires.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a busy stream, a quiet one and tombstones are no cause for alarm
    interval: 1m
    input_series:
      - { series: 'itemstream_ready{group="g"}', values: 1x60 }
      - { series: 'itemstream_stream_phase{group="g",topic="t",partition="0",phase="running"}', values: 1x60 }
      - { series: 'itemstream_stream_phase{group="g",topic="t",partition="0",phase="halted"}', values: 0x60 }
      - { series: 'itemstream_lag_offsets{group="g",topic="t",partition="0"}', values: 9000000-1000x60 }
      - { series: 'itemstream_commits_total{group="g",topic="t",partition="0"}', values: 0+60x60 }
      - { series: 'itemstream_baskets_total{group="g",topic="t",partition="0"}', values: 0+1000x60 }
      - { series: 'itemstream_rejects_total{group="g",topic="t",partition="0",reason="tombstone"}', values: 0+500x60 }
      - { series: 'itemstream_rejects_total{group="g",topic="t",partition="0",reason="filtered"}', values: 0+500x60 }
      - { series: 'itemstream_lag_offsets{group="g",topic="t",partition="1"}', values: 0x60 }
      - { series: 'itemstream_commits_total{group="g",topic="t",partition="1"}', values: 5x60 }
      - { series: 'itemstream_baskets_total{group="g",topic="t",partition="1"}', values: 5x60 }
      - { series: 'itemstream_snapshot_age_seconds{group="g",topic="t",partition="1"}', values: 0+60x60 }
    promql_expr_test:
      - { expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 50m, exp_samples: [] }

  - name: the only worker disappears
    interval: 1m
    input_series:
      - { series: 'itemstream_ready{group="g"}', values: 1x10 stale }
      - { series: 'itemstream_stream_phase{group="g",topic="t",partition="0",phase="running"}', values: 1x10 stale }
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="ItemstreamAbsent"}', value: 1 }
          - { labels: '{alertname="ItemstreamGroupDown"}', value: 1 }
          - { labels: '{alertname="ItemstreamStreamUnowned"}', value: 1 }

  - name: everything else goes wrong
    interval: 1m
    input_series:
      - { series: 'itemstream_ready{group="g",instance="a"}', values: 1x60 }
      - { series: 'itemstream_ready{group="g",instance="b"}', values: 0x60 }
      - { series: 'itemstream_merger_failing{group="g"}', values: 1x60 }
      - { series: 'itemstream_stream_phase{group="g",topic="t",partition="0",phase="halted"}', values: 1x60 }
      - { series: 'itemstream_lag_offsets{group="g",topic="t",partition="0"}', values: 100000+1000x60 }
      - { series: 'itemstream_commits_total{group="g",topic="t",partition="0"}', values: 5x60 }
      - { series: 'itemstream_restores_total{group="g",topic="t",partition="0"}', values: 0+1x60 }
      - { series: 'itemstream_baskets_total{group="g",topic="t",partition="1"}', values: 0+1000x60 }
      - { series: 'itemstream_rejects_total{group="g",topic="t",partition="1",reason="shape"}', values: 0+20x60 }
      - { series: 'itemstream_snapshot_age_seconds{group="g",topic="t",partition="1"}', values: 0+60x60 }
      - { series: 'itemstream_capped_snapshots_total{group="g",topic="t",partition="2"}', values: 0+1x60 }
    promql_expr_test:
      - expr: *firing
        eval_time: 50m
        exp_samples:
          - { labels: '{alertname="ItemstreamFallingBehind"}', value: 1 }
          - { labels: '{alertname="ItemstreamManyRejects"}', value: 1 }
          - { labels: '{alertname="ItemstreamRestoringOften"}', value: 1 }
          - { labels: '{alertname="ItemstreamSnapshotsCapped"}', value: 1 }
          - { labels: '{alertname="ItemstreamSnapshotsStale"}', value: 1 }
          - { labels: '{alertname="ItemstreamStreamHalted"}', value: 1 }
          - { labels: '{alertname="ItemstreamStreamStuck"}', value: 1 }
          - { labels: '{alertname="ItemstreamTopicWideFailing"}', value: 1 }
          - { labels: '{alertname="ItemstreamWorkerNotReady"}', value: 1 }

  - name: a new explanation fires once, also if it comes back or its server restarts
    interval: 1m
    input_series:
      - { series: 'itemstream_ready{group="g"}', values: 1x120 }
      - { series: 'itemstream_explanation{group="g",miner="m",condition="c",items="old",instance="a"}', values: 0.5x40 stale }
      - { series: 'itemstream_explanation{group="g",miner="m",condition="c",items="new",instance="a"}', values: _x50 0.5x20 stale }
      - { series: 'itemstream_explanation{group="g",miner="m",condition="c",items="old",instance="b"}', values: _x90 0.5x30 }
      - { series: 'itemstream_serve_age_seconds{group="g"}', values: 1x99 0+60x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 39m, exp_samples: [] }
      - expr: 'count by (items) (ALERTS{alertstate="firing"})'
        eval_time: 55m
        exp_samples: [{ labels: '{items="new"}', value: 1 }]
      - { expr: *firing, eval_time: 95m, exp_samples: [] }
      - { expr: *firing, eval_time: 110m, exp_samples: [{ labels: '{alertname="ItemstreamServeStale"}', value: 1 }] }
