# A whole configuration for a Prometheus on the daemon's host. Or copy its two parts into yours.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The rules and the dashboard take each job's name for one cluster. List its standbys here too.
  - job_name: cosched
    static_configs:
      - targets: ["127.0.0.1:9470"]
