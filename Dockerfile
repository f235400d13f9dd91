# torch's wheel brings its own CUDA libraries, so a GPU host needs only its driver.
FROM python:3.11-slim-bookworm

# torch.compile needs g++. git records the commit and fetches git requirements, and KubeRay's
# health probes call wget. On ARM, Procgen's Qt has no wheel.
# hadolint ignore=DL3008,SC2046
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ git wget \
        $([ "$(uname -m)" = x86_64 ] || echo libqt5gui5) \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --shell /bin/bash --uid 1001 aicrowd

# cu126 runs on every card from the competition's V100 to the H100. Blackwell needs cu130.
ARG TORCH_BUILD=cu126
COPY requirements.txt /tmp/requirements.txt
# KubeRay submits jobs to Ray's dashboard and probes it, and that is in ray[default].
# hadolint ignore=DL3013
RUN if [ "$TORCH_BUILD" != default ]; then \
        pip install --no-cache-dir --index-url "https://download.pytorch.org/whl/$TORCH_BUILD" \
            "$(grep '^torch==' /tmp/requirements.txt || echo torch)"; \
    fi \
    && pip install --no-cache-dir -r /tmp/requirements.txt "ray[default]"

COPY --chown=aicrowd:aicrowd . /home/aicrowd
# hadolint ignore=DL3066
USER aicrowd
WORKDIR /home/aicrowd
# The image holds the packages, so run.sh installs nothing, and it resumes after a restart.
ENV AICROWD_IS_GRADING=true PYTHONPATH=/home/aicrowd
ENTRYPOINT ["/home/aicrowd/run.sh"]
