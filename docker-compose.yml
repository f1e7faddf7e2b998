# The whole loop on one machine, bidding in a simulated market. See docs/operations.md.
#
#   docker compose up --build
#   docker compose up --scale joiner=3
#   docker compose --profile monitoring up
#   docker compose --profile cluster up
#   docker compose exec learner bidloop status bidloop.toml
name: bidloop

x-bidloop: &bidloop
  build: .
  init: true
  volumes:
    - data:/data
    - ./deploy/compose/bidloop.toml:/data/bidloop.toml:ro

x-worker: &worker
  <<: *bidloop
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on:
    kafka: { condition: service_healthy }
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import urllib.request; urllib.request.urlopen("http://127.0.0.1:9464/readyz")
    interval: 10s
    timeout: 5s
    start_period: 2m

x-dask: &dask
  <<: *bidloop
  entrypoint: [dask]
  profiles: [cluster]
  restart: unless-stopped
  networks: [cluster]

services:
  kafka:
    image: apache/kafka:4.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:9092:19092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENERS: STACK://:9092,HOST://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: STACK://kafka:9092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: STACK:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: STACK
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-cluster.sh, cluster-id, --bootstrap-server, "kafka:9092"]
      interval: 10s
      timeout: 10s
      start_period: 1m

  joiner:
    <<: *worker
    command: [run, bidloop.toml, --role, joiner, --host, 0.0.0.0, --port, "9464"]

  learner:
    <<: *worker
    command: [run, bidloop.toml, --role, learner, --host, 0.0.0.0, --port, "9464"]
    networks: [default, cluster]

  scheduler: # whoever reaches it can run code, so it has a network of its own
    <<: *dask
    command: [scheduler, --host, scheduler, --port, "8786", --no-dashboard, --dashboard-address, "127.0.0.1:0"]

  parameter-server:
    <<: *dask
    command:
      [worker, "tcp://scheduler:8786", --nthreads, "1", --memory-limit, "0", --no-dashboard, --dashboard-address, "127.0.0.1:0"]
    deploy: { replicas: 2 }

  publisher:
    <<: *worker
    command: [run, bidloop.toml, --role, publisher, --host, 0.0.0.0, --port, "9464"]

  recorder:
    <<: *worker
    command: [run, bidloop.toml, --role, recorder, --host, 0.0.0.0, --port, "9464"]

  shader:
    <<: *worker
    command: [run, bidloop.toml, --role, shader, --host, 0.0.0.0, --port, "9464"]

  ledger:
    image: valkey/valkey:8.1
    restart: unless-stopped
    command: [valkey-server, --appendonly, "yes", --maxmemory, 1gb, --maxmemory-policy, volatile-ttl]
    volumes: ["ledger:/data"]
    healthcheck:
      test: [CMD, valkey-cli, ping]
      interval: 10s

  bidder:
    <<: *bidloop
    entrypoint: [python, /opt/examples/bidder.py]
    command:
      [bidloop.toml, --host, 0.0.0.0, --port, "8090", --address, "http://bidder:8090", --ledger, "valkey://ledger"]
    ports: ["127.0.0.1:8090:8090"]
    restart: unless-stopped
    depends_on:
      kafka: { condition: service_healthy }
      ledger: { condition: service_healthy }
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8090/health")
      start_period: 1m

  simulator: # the exchange, the rival bidders, and the producer of clicks and conversions
    <<: *bidloop
    entrypoint: [python, /opt/examples/exchange.py]
    command: [bidloop.toml, --bidder, "http://bidder:8090/bid"]
    restart: unless-stopped
    depends_on:
      bidder: { condition: service_healthy }

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/ready"]

  grafana:
    image: grafana/grafana:12.1.0
    profiles: [monitoring]
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/bidloop/dashboard.json
    volumes:
      - ./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/bidloop.yml:ro
      - ./deploy/grafana/provider.yml:/etc/grafana/provisioning/dashboards/bidloop.yml:ro
      - ./deploy/grafana/dashboard.json:/etc/bidloop/dashboard.json:ro
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]

networks:
  cluster: { internal: true }

volumes:
  data:
  kafka:
  ledger:
  prometheus:
