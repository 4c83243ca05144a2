# The image for kuberay.yaml. From the checkout:
#
#   docker build -f cluster/Dockerfile -t IMAGE . && docker push IMAGE
#
# Ray's own image has the dashboard, through which KubeRay submits the job.
FROM rayproject/ray:2.61.0-py311-cpu

COPY --chown=ray pyproject.toml README.md LICENSE /tmp/project/
COPY --chown=ray fedcvr_ray /tmp/project/fedcvr_ray
# The default torch brings 3 GB of CUDA, which nothing here uses.
RUN pip install --no-cache-dir "torch<2.14" --index-url https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir /tmp/project "ray==2.61.0"

# No usage report, and no question to the cloud's metadata address.
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=none
RUN echo '{}' > ~/ray_bootstrap_config.yaml
