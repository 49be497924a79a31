# Machines that you already have, reached by SSH. Replace the addresses and the user, and run `ray up` from the
# repository's root. Each machine needs Docker and the NVIDIA container toolkit.
cluster_name: trojscan

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: trojscan

min_workers: 2
max_workers: 2

docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: trojscan
  run_options:
    - --env RAY_AUTH_MODE=token
    - --env RAY_USAGE_STATS_ENABLED=0
    - --env RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9

file_mounts:
  ~/trojscan: .
  ~/.ray/auth_token: ~/.ray/auth_token
rsync_exclude: ["**/.git", "**/.venv", "/demo", "/runs"]
rsync_filter: [.gitignore]

setup_commands:
  - pip install -c ~/trojscan/constraints.txt "$HOME/trojscan[all]"

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
    --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
