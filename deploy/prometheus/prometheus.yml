global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: itemstream
    # Compose's DNS gives the address of every worker under the service's name.
    dns_sd_configs:
      - { names: [worker], type: A, port: 9464, refresh_interval: 5s }
  - job_name: itemstream-serve
    authorization: { credentials_file: /run/itemstream/token }
    static_configs:
      - targets: ["serve:8080"]
