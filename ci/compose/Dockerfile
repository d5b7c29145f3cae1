# One image for every host. An engine with no route out needs a base that has the Debian packages, and wheels
# that PIP_FIND_LINKS names.
ARG BASE_IMAGE=debian:bookworm
FROM ${BASE_IMAGE}
WORKDIR /opt/checkout

# The dependencies first, so that a change of code does not install them again.
COPY ci/install-packages ci/
RUN ci/install-packages python3-venv git
COPY pyproject.toml ./
COPY dask_oarnight/__init__.py dask_oarnight/
ENV PATH=/opt/venv/bin:$PATH OARNIGHT_WHEELS=/opt/site-wheels
RUN touch README.md LICENSE && python3 -m venv /opt/venv \
    && pip install -q --no-cache-dir -e ".[test]" \
    && pip wheel -q --no-cache-dir -w "$OARNIGHT_WHEELS" ".[dashboard,notify]" iniconfig \
    && rm "$OARNIGHT_WHEELS"/dask_oarnight-*.whl

COPY ci ci
RUN ci/oar-testbed install

COPY . .
RUN chmod -R a+rX . && python -m compileall -q dask_oarnight
