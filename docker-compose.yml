# A store, the server, the monitor and two nodes. docs/cluster.md shows how to make .env, which holds the passwords.
name: farm

x-farm: &farm
  build: .
  init: true
  restart: unless-stopped
  depends_on:
    redis: { condition: service_healthy }

x-environment: &environment
  FARM_URL: redis://:${FARM_STORE_PASSWORD:?put a random hexadecimal password in .env}@redis:6379/0

x-node: &node
  <<: *farm
  environment: *environment
  stop_grace_period: 1m
  healthcheck:
    test: ["CMD-SHELL", 'farm nodes --csv | grep -Eq "^$$(uname -n),(up|drained),"']
    interval: 30s
    start_period: 30s

x-shared: &shared
  profiles: [shared]
  build: { context: ., target: shared }
  init: true
  restart: unless-stopped
  stop_grace_period: 1m

services:
  redis:
    image: redis:8
    user: redis
    restart: unless-stopped
    environment:
      REDISCLI_AUTH: ${FARM_STORE_PASSWORD:?put a random hexadecimal password in .env}
    # The password goes in by standard input, since anybody on the host can read a command line.
    command:
      - sh
      - -c
      - |
        exec redis-server /etc/farm/redis.conf --dir /data --bind 0.0.0.0 - <<END
        requirepass $$REDISCLI_AUTH
        END
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["./config/redis.conf:/etc/farm/redis.conf:ro", "store:/data"]
    healthcheck:
      test: ["CMD-SHELL", "redis-cli ping | grep -q PONG"]
      interval: 5s
      start_period: 5m

  # The nodes ship their output to this service, which keeps it in /state.
  server:
    <<: *farm
    hostname: server
    command: [farm, server, start, --head, --listen, "0.0.0.0:6381"]
    environment: *environment
    volumes: ["server:/state"]
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 6381))"]
      interval: 30s
      start_period: 30s

  flower:
    <<: *farm
    command: [farm, monitor, --address, 0.0.0.0]
    environment:
      <<: *environment
      FARM_MONITOR_PASSWORD: ${FARM_MONITOR_PASSWORD:?put a random password in .env}
    ports: ["127.0.0.1:5555:5555"]
    healthcheck:
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:5555/healthcheck')"]
      interval: 30s
      start_period: 30s

  # A node takes its name from its host, and keeps output in /state until it is shipped.
  node-a:
    <<: *node
    hostname: node-a
    command: [farm, node, start, --group, short, --slots, "2"]
    volumes: ["node-a:/state", "work:/work"]

  node-b:
    <<: *node
    hostname: node-b
    command: [farm, node, start, --group, long, --slots, "2"]
    volumes: ["node-b:/state", "work:/work"]

  # A separate, shared farm. Only root can read the URL in /join.
  lab-head:
    <<: *shared
    hostname: lab-head
    command:
      - sh
      - -ec
      - |
        umask 077
        farm up --shared --no-node --listen lab-head:6380
        farm url > /join/farm.url
        trap 'farm down --now; exit' TERM
        sleep infinity &
        wait
    volumes: ["lab-head:/state", "lab-join:/join", "lab-homes:/home"]
    healthcheck:
      test: ["CMD-SHELL", "test -s /join/farm.url && farm nodes"]
      interval: 5s
      start_period: 5m

  lab-node:
    <<: *shared
    hostname: lab-node
    depends_on:
      lab-head: { condition: service_healthy }
    command: [farm, node, start, --url-file, /join/farm.url, --slots, "2"]
    volumes: ["lab-node:/state", "lab-join:/join:ro", "lab-homes:/home"]
    healthcheck:
      test: ["CMD-SHELL", 'farm nodes --csv | grep -Eq "^$$(uname -n),(up|drained),"']
      interval: 30s
      start_period: 30s

volumes:
  lab-head:
  lab-node:
  lab-join:
  lab-homes:
  store:
  server:
  node-a:
  node-b:
  work:
