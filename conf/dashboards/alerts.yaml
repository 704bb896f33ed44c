# Prometheus alerting rules for Weft. For the Prometheus Operator, `groups` is a PrometheusRule's spec.
groups:
  - name: weft
    rules:
      - alert: WeftAgentDown
        expr: up == 0 and on (job, instance) max_over_time(weft_ready[1d]) >= 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.instance }} does not answer.
          description: Traffic still flows, but no pod can start and no change takes effect. Read its log.
      - alert: WeftAgentNotReady
        expr: weft_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.instance }} is not ready.
          description: Run weft status on the node to see what it waits for.
      - alert: WeftWatchDown
        expr: |
          min by (job, instance) (weft_watch_up) == 0
          or max by (job, instance) (weft_watch_age_seconds) > 180
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.instance }} cannot follow the API server.
          description: Its Services and policies are as they last were. Run weft doctor on the node.
      - alert: WeftTableNearlyFull
        expr: weft_table_entries{table!="connections"} / weft_table_capacity > 0.85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.table }} table on {{ $labels.instance }} is {{ $value | humanizePercentage }} full.
          description: A full table refuses new entries. Raise its size under the tables setting.
      - alert: WeftConnectionTableNearlyFull
        expr: |
          2 * weft_conntrack_flows{state="established"}
            / ignoring (state, table) weft_table_capacity{table="connections"} > 0.85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Established connections fill {{ $value | humanizePercentage }} of the table on {{ $labels.instance }}.
          description: They are never evicted. See who holds them with weft connections, or raise tables.connections.
      - alert: WeftConnectionsRefused
        expr: |
          rate(weft_dropped_packets_total{reason=~"CT_MAP_INSERTION_FAILED|NO_MAPPING_FOR_NAT_MASQUERADE|CONNECTION_QUOTA_EXCEEDED"}[5m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no room for new connections: {{ $labels.reason }}."
          description: Run weft top on the node to see who opens them.
      - alert: WeftUnexpectedDrops
        expr: |
          rate(weft_dropped_packets_total{reason=~"FIB_LOOKUP_FAILED|TUNNEL_SOURCE_MISMATCH|PACKET_REWRITE_FAILED|INVALID_SOURCE_IP"}[5m]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps dropping packets: {{ $labels.reason }}."
          description: Run weft flows --drop-reason-desc {{ $labels.reason }} on the node.
      - alert: WeftPodsCannotStart
        expr: rate(weft_cni_adds_total{result!="ok"}[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Pods get no network on {{ $labels.instance }}: {{ $labels.result }}."
          description: The pods' Events give the cause. weft ipam shows the node's addresses.
      - alert: WeftPodsDisconnected
        expr: weft_endpoints{state="disconnected"} > 0 or weft_unmanaged_pods > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} pods on {{ $labels.instance }} are not connected by Weft."
          description: Run weft endpoints on the node, and recreate the pods that it names.
      - alert: WeftPolicyStale
        expr: weft_policy_stale_pods + weft_policy_stale_peers > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Network policy on {{ $labels.instance }} is out of date.
          description: A table is too small for the present rules. weft doctor names it.
      - alert: WeftServicesNotProgrammed
        expr: weft_services_not_programmed > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} Services on {{ $labels.instance }} are out of date."
          description: Run weft doctor on the node.
      - alert: WeftDNSFailing
        expr: |
          1 - (
            sum by (job, instance) (rate(hubble_dns_responses_total{rcode=~"No Error|Non-Existent Domain"}[5m]))
            or 0 * sum by (job, instance) (rate(hubble_dns_queries_total[5m]))
          ) / (sum by (job, instance) (rate(hubble_dns_queries_total[5m])) > 0.1) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of DNS queries on {{ $labels.instance }} fail or go unanswered."
          description: Run weft flows --port 53 on the node.
      - alert: WeftFlowExportLosing
        expr: rate(hubble_lost_events_total{source="export"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The flow export on {{ $labels.instance }} is missing records.
          description: Its output is stuck or too slow. weft status says if it cannot write.
