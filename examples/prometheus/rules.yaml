# Alert rules for Prometheus. They expect the hub and each gateway under jobs whose names start with `postern`.
groups:
  - name: postern
    rules:
      - alert: PosternDown
        expr: up{job=~"postern.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer"}
      - alert: PosternGatewayDoesNotForward
        expr: postern_gateway_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Something stops {{ $labels.instance }} forwarding; `postern gateways list` says what"}
      - alert: PosternGatewayHasAProblem
        expr: postern_gateway_has_problem == 1 and postern_gateway_ready == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} forwards, and cannot write to its disk"}
      - alert: PosternGatewayHasNoHub
        expr: postern_gateway_hub_connected == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} hears of no new node, rule or revocation"}
      - alert: PosternNeedsAPerson
        expr: postern_hub_open_alerts{kind=~"quorum_at_risk|backup_failed|gateway_lost"} > 0
        labels: {severity: critical}
        annotations: {summary: "The hub has raised {{ $labels.kind }}; its console says why"}
      - alert: PosternNodesWait
        expr: postern_hub_nodes{state="pending"} > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Nodes of {{ $labels.cluster }} wait for approval"}
      - alert: PosternRolloutStopped
        expr: postern_hub_rollout_stopped == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "`postern health {{ $labels.cluster }}` says where its rollout stopped"}
      - alert: PosternClusterUnhealthy
        expr: postern_hub_check_ok{check!="rollout"} == 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "`postern health {{ $labels.cluster }}` says why the check {{ $labels.check }} fails"}
