# For docker-compose.yml, whose DNS gives one address for each container of a service.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: bidloop
    dns_sd_configs:
      - names: [joiner, learner, publisher, recorder, shader]
        type: A
        port: 9464
