# Scrapes dvfsd on every node. Merge this into your own prometheus.yml.
# Each node needs `listen: 0.0.0.0:19480` (or one address of its own) unless Prometheus runs on it.
global:
  evaluation_interval: 30s

rule_files:
  - rules.yml
  - alerts.yml

scrape_configs:
  - job_name: dvfsd # The alert on a daemon that is down selects this name.
    scrape_interval: 30s # The rules and the dashboard need 1m or less.
    static_configs:
      - targets:
          - 127.0.0.1:19480
