# AWS: a CPU head and spot GPU workers that scale from zero. docs/clusters.md lists what to create first.
# Every key is stated, because Ray's defaults include a public dashboard, a nightly wheel and access to all of S3.
cluster_name: trojscan
auth_mode: token  # `ray up` makes ~/.ray/auth_token if there is none, and sends it to every node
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
  image: rayproject/ray:2.61.0-py314-gpu
  container_name: trojscan
  run_options:
    - --env RAY_AUTH_MODE=token
    - --env RAY_USAGE_STATS_ENABLED=0
    - --env RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
  worker_run_options: [--gpus all]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it drives the scan, and never opens a checkpoint
    node_config:
      InstanceType: m6i.xlarge
      # Ray's own choice is an Ubuntu 18.04 image whose driver cannot run CUDA 13. EC2 resolves this name in any region.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: trojscan-head}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}]
  gpu:
    min_workers: 0
    max_workers: 20
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g5.2xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: trojscan-worker}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}]

# Named one by one, because `ray up` hashes all that lies under a mount, even what is excluded from the copy.
file_mounts:
  ~/trojscan/trojscan: trojscan
  ~/trojscan/pyproject.toml: pyproject.toml
  ~/trojscan/constraints.txt: constraints.txt
  ~/trojscan/README.md: README.md
  ~/trojscan/LICENSE: LICENSE
rsync_exclude: ["**/__pycache__"]
rsync_filter: []

initialization_commands: []
setup_commands:
  # pip builds inside the folder, which Docker makes for root.
  - rm -rf ~/build && cp -r ~/trojscan ~/build && pip install -c ~/build/constraints.txt "$HOME/build[all]"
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
