apiVersion: 1
providers:
  - name: draftwire
    type: file
    options:
      path: /etc/grafana/dashboards
