# The image for rayjob.yaml. From the repository's root: docker build -f deploy/Dockerfile -t trojscan:0.1.0 .
FROM rayproject/ray:2.61.0-py314-gpu
COPY --chown=ray pyproject.toml constraints.txt README.md LICENSE /opt/trojscan/
COPY --chown=ray trojscan /opt/trojscan/trojscan
COPY --chown=ray ray_jobs /opt/trojscan/ray_jobs
RUN pip install --no-cache-dir -c /opt/trojscan/constraints.txt "/opt/trojscan[all]"
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
