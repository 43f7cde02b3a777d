# Scrapes a worker and a gateway on this machine, started with `--metrics` on these addresses.
global:
  scrape_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: inferry
    static_configs:
      - targets: ["127.0.0.1:9464", "127.0.0.1:9465"]
