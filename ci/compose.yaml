# The OAR testbed in unprivileged containers, on a network with no route out. ci/compose-suite runs the tests on it.
x-image: &image
  image: oarnight-testbed
  pull_policy: never

x-host: &host
  <<: *image
  entrypoint: [sh, -c, "exec /usr/bin/python3 -IS ci/compose/control.py /run/control/$${HOSTNAME%%.*}"]
  mem_limit: 4g
  volumes:
    - &control control:/run/control
    - &home home:/home
    - &small small:/mnt

services:
  database:
    <<: *host
    hostname: database.oar.test
    networks: {default: {aliases: [database.oar.test]}}
  frontend:
    <<: *host
    hostname: frontend.oar.test
    networks: {default: {aliases: [frontend.oar.test]}}
  alpha-1:
    <<: *host
    hostname: alpha-1.oar.test
    networks: {default: {aliases: [alpha-1.oar.test]}}
  alpha-2:
    <<: *host
    hostname: alpha-2.oar.test
    networks: {default: {aliases: [alpha-2.oar.test]}}
    # A test turns this node's own network interface off.
    cap_add: [NET_ADMIN]
  alpha-3:
    <<: *host
    hostname: alpha-3.oar.test
    networks: {default: {aliases: [alpha-3.oar.test]}}
  beta-1:
    <<: *host
    hostname: beta-1.oar.test
    networks: {default: {aliases: [beta-1.oar.test]}}
  beta-2:
    <<: *host
    hostname: beta-2.oar.test
    networks: {default: {aliases: [beta-2.oar.test]}}
  gamma-1:
    <<: *host
    hostname: gamma-1.oar.test
    networks: {default: {aliases: [gamma-1.oar.test]}}
    # It also plays the laptop, which has a disk of its own.
    volumes: [*control, *home, *small, "laptop:/srv"]

  tests:
    <<: *image
    build:
      context: ..
      dockerfile: ci/compose/Dockerfile
      args:
        BASE_IMAGE: ${BASE_IMAGE:-debian:bookworm}
    command: [pytest, tests/oar]
    depends_on: [database, frontend, alpha-1, alpha-2, alpha-3, beta-1, beta-2, gamma-1]
    environment:
      OAR_TESTBED_HOSTS: containers
      OAR_TESTBED_DIR: /testbed
    init: true
    mem_limit: 2g
    network_mode: none
    volumes: [*control, *small, "home:/testbed/home", "laptop:/testbed/gamma-1/srv"]

networks:
  default:
    internal: true

volumes:
  control:
  home:
  laptop:
  # For the test of a full disk.
  small:
    driver_opts: {type: tmpfs, device: tmpfs, o: size=4m}
