# The hub, broker and object store. Start with: ACCLIMATE_HUB_HOST=hub.example.com docker compose up --detach
name: acclimate
services:
  hub:
    build:
      context: ../..
      dockerfile: deploy/containers/Dockerfile
      args:
        EXTRAS: hub
    command: up
    init: true
    restart: unless-stopped
    stop_grace_period: 30s
    # Host networking keeps the dashboard on loopback, and gives the servers the same address for the hub and devices.
    network_mode: host
    environment:
      ACCLIMATE_HUB_HOST: ${ACCLIMATE_HUB_HOST:-127.0.0.1}
    ulimits:
      nofile: 65536
    volumes:
      - state:/state
volumes:
  state:
