# Machines that you already have, reached by SSH. Replace the addresses and the user, and run `ray up` from the
# repository's root. Each machine needs Docker; those with a GPU also need NVIDIA's container toolkit and a driver
# for CUDA 13 (580 or later).
cluster_name: trojscan
auth_mode: token  # `ray up` makes ~/.ray/auth_token if there is none, and sends it to every node

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: trojscan

min_workers: 2
max_workers: 2

docker:
  image: rayproject/ray:2.61.0-py314-gpu
  container_name: trojscan
  run_options:
    - --env RAY_AUTH_MODE=token
    - --env RAY_USAGE_STATS_ENABLED=0
    - --env RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9

# Named one by one, because `ray up` hashes all that lies under a mount, even what is excluded from the copy.
file_mounts:
  ~/trojscan/trojscan: trojscan
  ~/trojscan/pyproject.toml: pyproject.toml
  ~/trojscan/constraints.txt: constraints.txt
  ~/trojscan/README.md: README.md
  ~/trojscan/LICENSE: LICENSE
rsync_exclude: ["**/__pycache__"]
rsync_filter: []

setup_commands:
  # pip builds inside the folder, which Docker makes for root.
  - rm -rf ~/build && cp -r ~/trojscan ~/build && pip install -c ~/build/constraints.txt "$HOME/build[all]"

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
    --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
