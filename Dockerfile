# torch's wheel brings its own CUDA libraries, so a GPU host needs only its driver.
FROM python:3.11-slim-bookworm

# libgl1 and libglib2.0-0 are for the Qt that Procgen draws with. git records the commit and
# fetches git requirements, and KubeRay's health probes call wget.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends git libgl1 libglib2.0-0 wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --shell /bin/bash --uid 1001 aicrowd

COPY requirements.txt /tmp/requirements.txt
RUN pip install --no-cache-dir -r /tmp/requirements.txt

COPY --chown=aicrowd:aicrowd . /home/aicrowd
# hadolint ignore=DL3066
USER aicrowd
WORKDIR /home/aicrowd
# The image holds the packages, so run.sh installs nothing, and it resumes after a restart.
ENV AICROWD_IS_GRADING=true PYTHONPATH=/home/aicrowd
ENTRYPOINT ["/home/aicrowd/run.sh"]
