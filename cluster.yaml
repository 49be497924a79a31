# AWS: a CPU head and spot GPU workers that scale from zero. docs/clusters.md lists the three things to create first.
# Every key is stated, because Ray's defaults include a public dashboard, a nightly wheel and access to all of S3.
cluster_name: trojscan
max_workers: 20
upscaling_speed: 2.0
idle_timeout_minutes: 3

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: trojscan
  run_options:
    - --env RAY_AUTH_MODE=token
    - --env RAY_USAGE_STATS_ENABLED=0
    - --env RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it drives the scan, and never opens a checkpoint
    node_config:
      InstanceType: m6i.xlarge
      IamInstanceProfile: {Name: trojscan-head}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}]
  gpu:
    min_workers: 0
    max_workers: 20
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g5.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: trojscan-worker}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}]

file_mounts:
  ~/trojscan: .
  ~/.ray/auth_token: ~/.ray/auth_token
rsync_exclude: ["**/.git", "**/.venv", "/demo", "/runs"]
rsync_filter: [.gitignore]

initialization_commands: []
setup_commands:
  - pip install -c ~/trojscan/constraints.txt "$HOME/trojscan[all]"
head_setup_commands:
  - pip install -c ~/trojscan/constraints.txt boto3
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
